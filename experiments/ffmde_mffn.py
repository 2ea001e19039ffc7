"""FF-MDE, Table 2, row 4: MFFN, which is CEM and LOHCS."""

from ffmde.experiment import DETRExperiment

experiment = DETRExperiment(cem=True, lohcs=True)
