"""Our own recipe, for the best detector soonest. It follows neither paper.

What is AUTO here is worked out from your data, by the rules in docs/plan.md. Any value that you give wins.
"""

from common.values import AUTO
from ppfs.experiment import PPFSExperiment

experiment = PPFSExperiment(
    # The model
    architecture="yolov8",
    backbone=AUTO,
    scale=AUTO,
    finest_stride=AUTO,
    fsf=False,
    fim=False,
    data_priors=True,
    least_quality=0.3,
    nms_iou=0.5,
    half_turn=AUTO,
    # What it sees
    image_size=AUTO,
    tile=AUTO,
    crop=AUTO,
    focus=AUTO,
    mosaic=AUTO,
    mosaic_off_epochs=0,
    mixup=0.0,
    zoom=0.25,
    aspect=0.15,
    shift=0.06,
    min_visible=0.25,
    brightness=0.3,
    contrast=0.3,
    flip_vertical=0.5,
    quarter_turns=AUTO,
    # How it learns
    epochs=AUTO,
    epoch_steps=AUTO,
    batch_size=AUTO,
    images_per_step=0,
    optimizer="muon",
    lr=0.003,
    backbone_lr=AUTO,
    freeze=AUTO,
    momentum=0.9,
    weight_decay=0.05,
    warmup_epochs=0.0,
    warmup_steps=50,
    warmup_bias_lr=0.0,
    ema_horizon=0.1,
)
