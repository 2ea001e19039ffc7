"""Our own recipe, for the best detector soonest. It follows neither paper."""

from ppfs.experiment import PPFSExperiment

experiment = PPFSExperiment(
    architecture="yolov8",
    scale="n",
    fsf=False,
    fim=False,
    data_priors=True,
    image_size=160,
    epochs=45,
    optimizer="muon",
    lr=0.006,
    momentum=0.9,
    weight_decay=0.05,
    images_per_step=0,
    warmup_epochs=0.5,
    warmup_bias_lr=0.0,
    ema_horizon=0.05,
    mosaic=0.0,
    mixup=0.0,
    zoom=0.1,
    shift=0.05,
    brightness=0.2,
    flip_vertical=0.5,
)
