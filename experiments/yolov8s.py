"""PPFS-YOLO, Table 6: the YOLOv8s baseline."""

from ppfs.experiment import PPFSExperiment

experiment = PPFSExperiment(architecture="yolov8", scale="s", fsf=False, fim=False)
