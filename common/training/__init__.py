"""Training: `train(experiment, data)` returns the `Run`. The loop is in `loop.py`, and one update in `step.py`."""

from common.training.launch import train
from common.training.run import Run

__all__ = ["Run", "train"]
