"""FF-MDE, Table 2, row 8: MFFN and BBDES."""

from ffmde.experiment import DETRExperiment

experiment = DETRExperiment(cem=True, lohcs=True, bbdes_stages=1)
