"""PPFS-YOLO, Table 8: FIM alone. Our reading: with L_phy, since only the next row is marked λ = 0."""

from ppfs.experiment import PPFSExperiment

experiment = PPFSExperiment(fsf=False)
