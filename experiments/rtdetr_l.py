"""PPFS-YOLO, Table 6: the RT-DETR-l baseline, which that paper trains by its own recipe and not by RT-DETR's."""

from common.experiment import Experiment
from ffmde.experiment import DETRExperiment

# Our reading: the loss keeps RT-DETR's own scale, and images are stretched as that model expects.
experiment = DETRExperiment(architecture="l", **vars(Experiment(loss_reduction="mean", stretch=True)))
