"""FF-MDE, Table 2, row 11: MFFN, AIFITSSA and AtUP."""

from ffmde.experiment import DETRExperiment

experiment = DETRExperiment(cem=True, lohcs=True, attention="tssa", atup=True)
