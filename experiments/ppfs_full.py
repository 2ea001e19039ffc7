"""PPFS-YOLO, Table 8, last row: FSF, FIM and L_phy."""

from ppfs.experiment import PPFSExperiment

experiment = PPFSExperiment()
