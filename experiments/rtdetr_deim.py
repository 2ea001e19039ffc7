"""FF-MDE, Tables 4 and 5: DEIM's method (Huang et al., 2025) on RT-DETR-R18.

One-to-one matching gives few positives. So for the first half of the run, mosaics of four half-size images and MixUp
multiply the boxes; and the loss makes more of the poor matches that they bring.
"""

from ffmde.experiment import DETRExperiment

experiment = DETRExperiment(
    class_loss="matchability", mosaic=0.5, mosaic_zoom=0.5, mixup=0.5, mosaic_until=0.5, mosaic_off_epochs=0
)
