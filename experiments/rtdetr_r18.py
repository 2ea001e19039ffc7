"""FF-MDE, Table 2, row 1: the RT-DETR-R18 baseline."""

from ffmde.experiment import DETRExperiment

experiment = DETRExperiment()
