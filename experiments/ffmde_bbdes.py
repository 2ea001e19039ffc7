"""FF-MDE, Table 2, row 5: BBDES."""

from ffmde.experiment import DETRExperiment

experiment = DETRExperiment(bbdes_stages=1)
