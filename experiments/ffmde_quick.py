"""FF-MDE for little data and time: an ImageNet backbone, Muon, and a short schedule. This is not the paper's recipe."""

from dataclasses import replace

from ffmde.experiment import experiment as full

experiment = replace(
    full,
    pretrained="imagenet",
    image_size=224,
    queries=100,
    denoising=30,
    epochs=14,
    batch_size=16,
    optimizer="muon",
    lr=1e-3,
    final_lr=0.05,
    momentum=0.9,
    warmup_steps=100,
    ema_horizon=0.05,
    zoom=0.1,
    shift=0.05,
    brightness=0.2,
    flip_vertical=0.5,
)
