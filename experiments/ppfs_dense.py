"""PPFS-YOLO with the dense edge predictor, which has the parameter counts of Tables 8 and 9."""

from ppfs.experiment import PPFSExperiment

experiment = PPFSExperiment(dense_predictor=True)
