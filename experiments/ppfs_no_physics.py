"""PPFS-YOLO, Table 8: FSF and FIM with λ = 0."""

from ppfs.experiment import PPFSExperiment

experiment = PPFSExperiment(physics_weight=0.0)
