"""FF-MDE, Table 2, row 2: CEM. Our reading, from its counts: this row also drops AIFI."""

from ffmde.experiment import DETRExperiment

experiment = DETRExperiment(cem=True, attention="none")
