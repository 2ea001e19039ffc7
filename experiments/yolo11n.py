"""PPFS-YOLO, Table 6: the YOLO11n baseline."""

from ppfs.experiment import PPFSExperiment

experiment = PPFSExperiment(architecture="yolo11", scale="n", fsf=False, fim=False)
