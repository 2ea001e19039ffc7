"""FF-MDE, Table 2, row 7: AtUP."""

from ffmde.experiment import DETRExperiment

experiment = DETRExperiment(atup=True)
