"""FF-MDE, Table 2, row 10: MFFN and AtUP."""

from ffmde.experiment import DETRExperiment

experiment = DETRExperiment(cem=True, lohcs=True, atup=True)
