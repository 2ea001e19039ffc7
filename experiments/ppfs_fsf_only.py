"""PPFS-YOLO, Table 8: FSF alone."""

from ppfs.experiment import PPFSExperiment

experiment = PPFSExperiment(fim=False)
