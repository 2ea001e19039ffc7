"""From format 1 to format 2. Every name and value is written out, so that no later default can change their meaning."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Stored = dict[str, Any]

EXPERIMENT_CLASSES = {"ppfs": "PPFSExperiment", "ffmde": "DETRExperiment"}
MODEL_CLASSES = {"ppfs": "YOLOArchitecture", "ffmde": "DETRArchitecture"}
MODEL_SETTINGS = {
    "ppfs": {"architecture", "scale", "fsf", "fim", "dense_predictor", "gate_bias", "gamma"},
    "ffmde": {
        "architecture",
        "cem",
        "lohcs",
        "bbdes_stages",
        "attention",
        "atup",
        "pretrained",
        "queries",
        "denoising",
    },
}
# What format 1 did where it had no setting.
ADDED_TO_ALL: Stored = {
    "nms_iou": None,
    "max_detections": None,
    "half_turn": False,
    "group": "",
    "patience": 0,
    "freeze": "",
    "sync_batchnorm": None,
}
ADDED_TO_ALL |= {"quarter_turns": 0.0, "rotation": 0.0, "blur": 0.0, "noise": 0.0}
ADDED_TO_ALL |= {"crop": 0, "focus": 0.75, "aspect": 0.0, "contrast": 0.0, "epoch_steps": 0, "minutes": None}
ADDED_TO_ALL |= {"max_false_rejects": None, "min_caught": None, "threshold_by": "box"}
ADDED_TO_ALL |= {"more_data": [], "folds": 0, "held_out_fold": 0, "mosaic_zoom": 1.0, "mosaic_until": 1.0}
ADDED_TO_MODELS: dict[str, Stored] = {"ppfs": {"backbone": "", "finest_stride": 8}, "ffmde": {"backbone": ""}}
ADDED_TO_RECIPES: dict[str, Stored] = {
    "ppfs": {"pretrained": "", "box_weight": 7.5, "class_weight": 0.5, "dfl_weight": 1.5},
    "ffmde": {"class_loss": "varifocal", "class_weight": 1.0, "l1_weight": 5.0, "giou_weight": 2.0},
}
ADDED_TO_RECIPES["ppfs"] |= {"backbone_lr": 1.0, "least_quality": 0.0}
NOT_OF_A_MODEL = {"data", "backgrounds", "repeat", "validate_on", "required_recall", "group", "split_seed"}
NOT_OF_A_MODEL |= {"max_false_rejects", "min_caught", "threshold_by", "more_data", "folds", "held_out_fold"}
NOT_OF_A_MODEL |= {"device", "precision", "workers", "cache_gb", "sync_batchnorm", "compile", "cuda_graphs"}


def config(stored: Stored) -> Stored:
    """Format 1 kept neither what the experiment's file said, nor where it ran."""
    return stored | _experiment(stored) | {"overridden": None, "plan": {}, "launches": []}


def export(stored: Stored) -> Stored:
    wishes = {"max_false_rejects": None, "min_caught": None, "required_recall": 0.0, "threshold_by": "box"}
    return stored | {"model": None, "max_detections": 300, "half_turn": False, "wishes": wishes}


def checkpoint(stored: Stored) -> Stored:
    experiment = _experiment(stored["experiment"])
    settings = experiment["settings"]
    side = settings["image_size"]
    preprocessing = {key: settings[key] for key in ("bit_depth", "stretch", "tile", "tile_overlap")}
    has_nms = experiment["family"] == "ppfs" and settings["architecture"] != "yolov10"
    return stored | {
        "experiment": experiment,
        "model": _model(experiment),
        "preprocessing": preprocessing | {"size": [side, side] if isinstance(side, int) else side},
        "nms_iou": 0.7 if has_nms else None,
        "max_detections": 300,
        "half_turn": False,
        "trained_on": None,
        "category_ids": stored["category_ids"] or list(range(len(stored["classes"]))),
        "thresholds": stored["thresholds"] or [0.25] * len(stored["classes"]),
        "training": stored["training"] and _training(stored["training"], stored["weights"], settings),
    }


def _experiment(stored: Stored) -> Stored:
    settings = {key: list(value) if isinstance(value, tuple) else value for key, value in stored["settings"].items()}
    if settings["cuda_graphs"]:
        settings["cuda_graphs"] = None  # true was the default, and meant wherever they work
    added: Stored = dict(ADDED_TO_ALL)
    for ancestor, names in MODEL_SETTINGS.items():
        if names <= settings.keys():  # a user's subclass has them too
            added |= ADDED_TO_MODELS[ancestor] | ADDED_TO_RECIPES[ancestor]
    # A subclass that was kept inside one of our packages was stored under that family, with its own name.
    family = stored["family"] if EXPERIMENT_CLASSES.get(stored["family"]) == stored["class"] else None
    return {"family": family, "class": stored["class"], "settings": added | settings, "source": {}}


def _model(experiment: Stored) -> Stored:
    family, settings = experiment["family"], experiment["settings"]
    if family is None:
        return experiment | {"settings": {key: value for key, value in settings.items() if key not in NOT_OF_A_MODEL}}
    names = MODEL_SETTINGS[family] | ADDED_TO_MODELS[family].keys()
    kept = {key: value for key, value in settings.items() if key in names}
    return experiment | {"class": MODEL_CLASSES[family], "settings": kept}


def _training(training: Stored, average: Stored, settings: Stored) -> Stored:
    old = training["learner"]
    loss_scale, skipped, skipped_in_a_row = old["counters"]
    scaler = {}
    if loss_scale != 1:
        weight = settings["batch_size"] if settings["loss_reduction"] == "sum" else 1  # it now multiplies the loss
        scaler = {"scale": float(loss_scale / weight), "growth_factor": 2.0, "backoff_factor": 0.5}
        scaler |= {"growth_interval": 2000, "_growth_tracker": 0}
    learner = {
        "model": old["model"],
        "criterion": {},
        "optimizers": {"by_position": old["optimizers"]},  # `finish_learner` finishes this
        "average": {"starting_statistics": old["starting_statistics"][0], "share": old["starting_statistics"][1]},
        "updates": old["updates"],
        "skipped": skipped,
        "skipped_in_a_row": skipped_in_a_row,
        "scaler": scaler,
    }
    # Each rank took `batch_size` images, and their number was not kept. But BatchNorm counted the batches, and its
    # copy in the average did not.
    counters = [name for name in average if name.endswith("num_batches_tracked")]
    batches = max((int(old["model"][name] - average[name]) for name in counters), default=0)
    batches_an_epoch = batches // len(training["history"])
    return training | {"learner": learner, "unvalidated": None, "batches_an_epoch": batches_an_epoch}


def finish_learner(learner: Stored, model: Any, lr_factor: Callable[[str], float]) -> Stored:
    """Format 1 knew tensors by their places, so this part has to wait until there is a model."""
    if "by_position" not in learner["optimizers"]:
        return learner
    average = {key: vector[_places_of_norms(model)] for key, vector in learner["average"].items()}
    return learner | {"optimizers": _by_name(learner["optimizers"], model, lr_factor), "average": average}


def _places_of_norms(model: Any) -> torch.Tensor:
    """Its vector of statistics held every floating-point buffer, each padded to 64 elements."""
    places = []
    for module in model.modules():
        for buffer in module.buffers(recurse=False):
            if buffer.is_floating_point():
                places += [getattr(module, "track_running_stats", False)] * (-(-buffer.numel() // 64) * 64)
    return torch.tensor(places, dtype=torch.bool)


def _by_name(stored: Stored, model: Any, lr_factor: Callable[[str], float]) -> Stored:
    members = _groups(model, lr_factor, uses_muon=len(stored["by_position"]) == 2)
    by_name: Stored = {}
    for optimizer in stored["by_position"]:
        for group in optimizer["param_groups"]:
            named = members[group["kind"], group["lr_factor"]]
            states = [optimizer["state"].get(index, {}) for index in group["params"]]
            if group["kind"] == "muon":
                by_name |= _unstack_muon(named, states)
            else:
                by_name |= dict(zip(named, states, strict=True))
    return {"parameters": by_name, "groups": []}


def _groups(model: Any, lr_factor: Callable[[str], float], uses_muon: bool) -> dict[tuple[str, float], Stored]:
    members: dict[tuple[str, float], Stored] = defaultdict(dict)
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            kind = "bias" if name == "bias" else "other"
            if name == "weight" and isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Linear | nn.Embedding):
                hidden = min(parameter.shape[:2]) > 1 and module not in model.class_layers()
                kind = "muon" if hidden and uses_muon else "weight"
            full_name = f"{path}.{name}"
            members[kind, lr_factor(full_name)][full_name.removeprefix(".")] = parameter
    return members


def _unstack_muon(named: Stored, states: list[Stored]) -> Stored:
    """The first weight of each shape held the momentum of all of that shape."""
    stacks: dict[tuple[int, int], Any] = {}
    by_name = {}
    for (name, weight), state in zip(named.items(), states, strict=True):
        shape = len(weight), weight.numel() // len(weight)
        if shape not in stacks:
            stacks[shape] = iter(state["average"])
        average = next(stacks[shape])
        gives_a_box = len(weight) <= 4  # AdamW takes such a layer, afresh
        by_name[name] = {} if gives_a_box else {"average": average}
    return by_name
