"""PPFS-YOLO, Table 6: the YOLOv10n baseline."""

from ppfs.experiment import PPFSExperiment

experiment = PPFSExperiment(architecture="yolov10", scale="n", fsf=False, fim=False)
