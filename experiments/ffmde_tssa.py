"""FF-MDE, Table 2, row 6: AIFITSSA."""

from ffmde.experiment import DETRExperiment

experiment = DETRExperiment(attention="tssa")
