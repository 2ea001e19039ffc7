"""FF-MDE, Table 2, row 9: MFFN and AIFITSSA."""

from ffmde.experiment import DETRExperiment

experiment = DETRExperiment(cem=True, lohcs=True, attention="tssa")
