"""Choosing the model where its settings are `auto`, as in experiments/fast.py. Neither paper does this."""

from typing import Any

from common.experiment import Choice, Outlook
from common.values import AUTO

CPU_BACKBONE = "timm:convnext_atto.d2_in1k"
GPU_BACKBONE = "timm:convnext_tiny.fb_in22k"
# Their gradients take half of a ConvNeXt's time, and a few defects can only spoil what ImageNet taught them.
CONVNEXT_FROZEN = "backbone.*.stem_*,backbone.*.stages_0,backbone.*.conv_dw"
PRETRAINED_LR = 0.2


def choose_model(settings: dict[str, Any], outlook: Outlook) -> dict[str, Choice]:
    backbone = _backbone(settings["pretrained"], outlook)
    name = backbone.value if settings["backbone"] == AUTO else settings["backbone"]
    has_weights = settings["pretrained"] != "none" and ("." in name or bool(settings["pretrained"]))
    is_trained = bool(name) and (has_weights or outlook.start.get("backbone") == name)

    freeze = Choice("", "all of the model learns")
    if is_trained and name.startswith("timm:convnext"):
        freeze = Choice(CONVNEXT_FROZEN, "the backbone's first stage and depthwise filters stay as they are")
    backbone_lr = Choice(1.0, "the backbone learns as fast as the rest")
    if is_trained:
        backbone_lr = Choice(PRETRAINED_LR, "a pretrained backbone learns more slowly")
    choices = {"backbone": backbone, "scale": _scale(outlook), "finest_stride": _finest_stride(outlook)}
    return choices | {"freeze": freeze, "backbone_lr": backbone_lr, "half_turn": _half_turn(settings)}


def _backbone(pretrained: str, outlook: Outlook) -> Choice:
    if "backbone" in outlook.start:
        return Choice(outlook.start["backbone"], "that of the model in --weights")
    if pretrained == "none" or (outlook.offline and not pretrained):
        return Choice("", "the YOLO's own, from random weights: nothing is downloaded")
    if outlook.on_gpu:
        return Choice(GPU_BACKBONE, "pretrained on ImageNet, and as large as a GPU affords")
    return Choice(CPU_BACKBONE, "pretrained on ImageNet, and small enough for a CPU")


def _scale(outlook: Outlook) -> Choice:
    if "scale" in outlook.start:
        return Choice(outlook.start["scale"], "that of the model in --weights")
    if outlook.on_gpu:
        return Choice("s", "a wider neck and head, for a GPU")
    return Choice("n", "the narrowest neck and head")


def _finest_stride(outlook: Outlook) -> Choice:
    size = f"the small defects are {outlook.small_defect:.0f} px at that size"
    if outlook.start.get("finest_stride") == 4:
        return Choice(4, "that of the model in --weights")
    if outlook.small_defect < 8:
        return Choice(4, f"{size}, less than a cell of the usual finest level")
    return Choice(8, f"{size}, so the usual three levels do")


def _half_turn(settings: dict[str, Any]) -> Choice:
    if not (settings["flip_horizontal"] and settings["flip_vertical"]):
        return Choice(False, "the model never sees an image upside down")
    if settings["architecture"] == "yolov10":
        return Choice(False, "two looks may pick different cells, and this model has no NMS")
    return Choice(True, "a second look, upside down, is more accurate; false is twice as fast")
