"""FF-MDE, Tables 4 and 5: torchvision's RetinaNet-R50, from random weights, by that paper's recipe."""

from torchvision.models.detection import retinanet_resnet50_fpn

from common.detector import Criterion, Detector
from common.experiment import Experiment
from common.torchvision_detector import TorchvisionDetector, its_own_losses
from ffmde.experiment import SHARED_RECIPE


class RetinaNet(Experiment):
    def build_model(self, num_classes: int) -> Detector:
        network = retinanet_resnet50_fpn(weights_backbone=None, num_classes=num_classes, score_thresh=0.001)
        return TorchvisionDetector(network, num_classes, first_label=0)

    def build_criterion(self) -> Criterion:
        return its_own_losses


experiment = RetinaNet(**SHARED_RECIPE)
