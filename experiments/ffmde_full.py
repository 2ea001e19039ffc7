"""FF-MDE, Table 2, row 12: the full model."""

from ffmde.experiment import DETRExperiment

experiment = DETRExperiment(cem=True, lohcs=True, bbdes_stages=1, attention="tssa", atup=True)
