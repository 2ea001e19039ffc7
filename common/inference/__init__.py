"""From images to detections: `Predictor`, `evaluate` and `export`."""

from common.inference.evaluation import Evaluation, evaluate
from common.inference.exporting import export
from common.inference.predictor import Prediction, Predictor

__all__ = ["Evaluation", "Prediction", "Predictor", "evaluate", "export"]
