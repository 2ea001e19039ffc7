"""The pictures of a report: first the parts that got the wrong verdict, then the boxes."""

from collections.abc import Iterator

import numpy as np

from common.inference.evaluation import Evaluation
from common.reports import html
from common.reports.closeups import closeup
from common.scoring.mistakes import Mistake, Mistakes
from common.scoring.parts import lie_on

SHOWN = 12  # pictures in a gallery


class Galleries:
    def __init__(self, evaluation: Evaluation) -> None:
        self.records = evaluation.records
        self.detections = evaluation.detections
        self.kept = [found.above(evaluation.thresholds) for found in evaluation.detections]
        self.thresholds = np.array(evaluation.thresholds)
        self.classes = evaluation.dataset.classes

    def of_parts(self) -> list[str]:
        defective = [index for index, record in enumerate(self.records) if len(record.labels)]
        caught = [index for index in defective if lie_on(self.kept[index].boxes, self.records[index].boxes).any()]
        missed = sorted(set(defective) - set(caught))
        good = [index for index, record in enumerate(self.records) if not len(record.labels)]
        good.sort(key=self._nearness, reverse=True)
        rejected = [index for index in good if len(self.kept[index].labels)]
        passed = [index for index in good if not len(self.kept[index].labels)]
        return [
            html.gallery(_heading("Defective parts that were missed", missed), map(self._defect, missed[:SHOWN])),
            html.gallery(_heading("Good parts that were rejected", rejected), map(self._good_part, rejected[:SHOWN])),
            html.gallery(_heading("Defective parts that were caught", caught), map(self._defect, _spread(caught))),
            html.gallery(
                _heading("Good parts that passed, closest calls first", passed), map(self._good_part, passed[:SHOWN])
            ),
        ]

    def of_boxes(self, mistakes: Mistakes) -> list[str]:
        """At IoU 0.5 and by class, as mAP counts them."""
        misses = self._worst(mistakes.misses, "was missed; the best score there is")
        false_alarms = self._worst(mistakes.false_alarms, "matches no label; it scores")
        return [
            html.gallery(f"Worst of {len(mistakes.misses)} misses", misses),
            html.gallery(f"Worst of {len(mistakes.false_alarms)} false alarms", false_alarms),
        ]

    def _nearness(self, index: int) -> float:
        """Of a part's best detection to its class's threshold."""
        found = self.detections[index]
        return (found.scores - self.thresholds[found.labels]).max(initial=-1)

    def _defect(self, index: int) -> html.Picture:
        """The one that came nearest to being found."""
        record, found = self.records[index], self.detections[index]
        scores = (lie_on(found.boxes, record.boxes) * found.scores[:, None]).max(0, initial=0)
        best = scores.argmax()
        caption = f"{self.classes[record.labels[best]]}; the best score on it is {scores[best]:.2f}"
        return self._picture(index, record.boxes[best], caption)

    def _good_part(self, index: int) -> html.Picture:
        found = self.kept[index]
        if not len(found.labels):
            return self._picture(
                index, None, f"its highest score is {self.detections[index].scores.max(initial=0):.2f}"
            )
        best = found.scores.argmax()
        caption = f"taken for {self.classes[found.labels[best]]}, with a score of {found.scores[best]:.2f}"
        return self._picture(index, found.boxes[best], caption)

    def _worst(self, mistakes: list[Mistake], words: str) -> Iterator[html.Picture]:
        first_of_each_image = np.unique([mistake.image for mistake in mistakes], return_index=True)[1]
        for place in sorted(first_of_each_image)[:SHOWN]:
            confidence, index, box, label = mistakes[place]
            yield self._picture(index, box, f"{self.classes[label]} {words} {confidence:.2f}")

    def _picture(self, index: int, focus: np.ndarray | None, caption: str) -> html.Picture:
        record = self.records[index]
        return closeup(record, self.kept[index].boxes, focus), f"{record.path.name}: {caption}"


def _heading(text: str, members: list[int]) -> str:
    return f"{text} ({f'{SHOWN} of ' if len(members) > SHOWN else ''}{len(members)})"


def _spread(members: list[int]) -> list[int]:
    return [members[place * len(members) // SHOWN] for place in range(SHOWN)] if len(members) > SHOWN else members
