"""FF-MDE, Tables 4 and 5: the YOLOv10-m baseline, by that paper's recipe."""

from ffmde.experiment import SHARED_RECIPE
from ppfs.experiment import PPFSExperiment

experiment = PPFSExperiment(architecture="yolov10", scale="m", fsf=False, fim=False, **SHARED_RECIPE)
