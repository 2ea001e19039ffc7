"""PPFS-YOLO, Table 8, first row: the YOLO12s baseline."""

from ppfs.experiment import PPFSExperiment

experiment = PPFSExperiment(fsf=False, fim=False)
