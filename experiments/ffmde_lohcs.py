"""FF-MDE, Table 2, row 3: LOHCS. The one row whose counts we do not match."""

from ffmde.experiment import DETRExperiment

experiment = DETRExperiment(lohcs=True)
