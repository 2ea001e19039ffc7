import pytest
import torch
from torch.testing import assert_close

from common.boxes import to_centre_size
from common.data.records import Record
from common.data.source import ImageSource
from common.layers import fold
from common.store.checkpoint import Checkpoint
from common.store.experiment_files import load_experiment
from common.store.foreign import ForeignModel, adopt
from ppfs.assigner import assign
from ppfs.head import grid
from tests.helpers import ROOT, count, random_batch, randomise_norms, tiny


@pytest.mark.parametrize(
    ("name", "classes", "training", "fused"),
    [
        ("yolov8s", 3, 11_136_761 - 16, 11_126_745 - 16),  # less the framework's frozen table of bins
        ("yolo11n", 3, 2_590_425 - 16, 2_582_737 - 16),
        ("yolov10n", 3, 2_708_210 - 16, 2_265_753 - 16),
        ("rtdetr_l", 6, 32_818_406 + 256, 31_996_070 + 256 - 768),  # a padding label more; three more norms folded
    ],
)
def test_parameter_counts(name, classes, training, fused):
    model = load_experiment(name).build_model(classes)
    assert (count(model), count(fold(model))) == (training, fused)


@pytest.mark.parametrize(
    "name",
    ["yolov8s", "yolo11n", "yolov10n"]
    + [name + scale for name in ("yolo12", "yolo11", "yolov8", "yolov10") for scale in "ml"],
)
def test_outputs_match_ultralytics(name, real_data):
    reference = torch.load(path := real_data(f"{name}.reference.pt"))
    model = Checkpoint(*adopt(ForeignModel(path, reference["state_dict"], list("abc"), 128))).build_model()
    outputs = model(reference["images"])
    boxes, scores = model.decode(outputs._replace(cells=outputs.many) if "v10" in name else outputs)
    deep = (
        name[-1] in "ml"
    )  # with random weights, their fp32 results differ from their own in fp64 by tenths of a pixel
    assert_close(to_centre_size(boxes), reference["decoded"].mT[..., :4], atol=0.5 if deep else 0.05, rtol=0)
    assert_close(scores, reference["decoded"].mT[..., 4:], atol=2e-3 if deep else 1e-7, rtol=2e-3)


def test_yolov10_deploys_its_single_head_which_does_not_train_the_features():
    experiment = tiny("ppfs", "architecture=yolov10", "fsf=false", "fim=false")
    model, batch = randomise_norms(experiment.build_model(3)), random_batch(0, [2, 3])
    images = batch.images
    assert_close(fold(model)(images).cells, model(images).cells, atol=1e-4, rtol=1e-4)
    experiment.build_criterion()(model.train()(images), batch)["single"].backward()
    assert {name.split(".")[0] for name, p in model.named_parameters() if p.grad is not None} == {"single_head"}
    first, last = (experiment.build_criterion()(model(images), batch._replace(progress=x)) for x in (0.0, 1.0))
    assert [(last[name] / first[name]).item() for name in ("box", "single")] == pytest.approx([0.1 / 0.8, 0.9 / 0.2])


def test_one_to_one_assignment_gives_each_box_one_cell():
    targets, (centres, _) = random_batch(0, [1, 1]).targets, grid(64, 64, (8, 16, 32), torch.device("cpu"))
    boxes = torch.cat([centres - 9, centres + 9], 1).expand(2, -1, -1)
    quality = assign(boxes, torch.rand(2, len(centres), 3), centres, targets, 7, keep_best=True).quality
    assert (quality > 0).sum(1).tolist() == [1, 1]


def test_priors_make_the_first_boxes_the_size_of_the_datas():
    experiment = tiny("ppfs", "data_priors=true")
    records = [Record.of(ROOT, (128, 128), [(0, 0, 32, 96)] * 5, [0, 0, 0, 0, 1])]
    experiment.initialise(model := experiment.build_model(2), ImageSource(records, experiment).census())
    boxes, scores = model.eval().decode(model(torch.rand(1, 3, 64, 64)))
    assert_close(to_centre_size(boxes)[0, 0, 2:], torch.tensor([16.0, 48.0]), atol=6, rtol=0)
    assert (scores[0, 0, 0] / scores[0, 0, 1]).item() == pytest.approx(4, rel=0.15)
