"""PPFS-YOLO's future work (section 5.5): an adaptive λ.

The paper gives no rule. Ours sets λ at each step so that λ · L_phy is a fixed share of the detection loss.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from common import ranks
from common.detector import Batch, Criterion
from ppfs.experiment import PPFSExperiment
from ppfs.model import Outputs


@dataclass(kw_only=True, frozen=True)
class AdaptiveLambda(PPFSExperiment):
    physics_share: float = 0.05  # of the detection loss; it takes the place of physics_weight

    def build_criterion(self) -> Criterion:
        fixed = super().build_criterion()

        def criterion(outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
            losses = fixed(outputs, batch)
            with torch.no_grad():
                detection = ranks.mean(losses["box"] + losses["class"] + losses["dfl"])
                weight = self.physics_share * detection / ranks.mean(outputs.physics).clamp(min=0.01)
            return losses | {"physics": weight * outputs.physics}

        return criterion


experiment = AdaptiveLambda()
