import pytest
import torch
from torch.testing import assert_close

from common.boxes import to_centre_size
from common.data.records import Record
from common.engine.foreign import ForeignModel
from common.layers import fold
from common.settings import load_experiment
from ppfs.assigner import assign
from ppfs.head import grid
from ppfs.pretrained import adopt
from tests.helpers import ROOT, count, learner_for, random_batch, randomise_norms, tiny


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
    model = load_experiment(str(ROOT / "experiments" / f"{name}.py")).build_model(classes)
    assert (count(model), count(fold(model))) == (training, fused)


@pytest.mark.parametrize("name", ["yolov8s", "yolo11n", "yolov10n"])
def test_outputs_match_ultralytics(name, real_data):
    reference = torch.load(path := real_data(f"{name}.reference.pt"))
    model = adopt(ForeignModel(path, reference["state_dict"], list("abc"), 128)).build_model()
    outputs = model(reference["images"])
    boxes, scores = model.decode(outputs._replace(cells=outputs.many) if name == "yolov10n" else outputs)
    assert_close(to_centre_size(boxes), reference["decoded"].mT[..., :4], atol=0.05, rtol=0)
    assert_close(scores, reference["decoded"].mT[..., 4:], atol=1e-7, rtol=2e-3)


def test_yolov10_deploys_its_single_head_which_does_not_train_the_features():
    experiment = tiny("ppfs", "architecture=yolov10", "fsf=false", "fim=false")
    model, batch = randomise_norms(experiment.build_model(3)), random_batch(0, [2, 3])
    images = batch.images.permute(0, 3, 1, 2) / 255
    assert_close(fold(model)(images).cells, model(images).cells, atol=1e-4, rtol=1e-4)
    experiment.build_criterion()(model.train()(images), batch.targets)["single"].backward()
    assert {name.split(".")[0] for name, p in model.named_parameters() if p.grad is not None} == {"single_head"}
    assert [experiment.loss_factor(name, 1.0) for name in ("box", "single")] == pytest.approx([0.1, 0.9])


def test_one_to_one_assignment_gives_each_box_one_cell():
    targets, (centres, _) = random_batch(0, [1, 1]).targets, grid(64, 64, torch.device("cpu"))
    boxes = torch.cat([centres - 9, centres + 9], 1).expand(2, -1, -1)
    quality = assign(boxes, torch.rand(2, len(centres), 3), centres, targets, 7, keep_best=True).quality
    assert (quality > 0).sum(1).tolist() == [1, 1]


@pytest.mark.parametrize(
    "words",
    [
        "ppfs architecture=yolov8",
        "ppfs architecture=yolov10",
        "ffmde architecture=l bbdes_stages=0 cem=false lohcs=false",
    ],
)
def test_a_step_moves_the_weights(words):
    learner = learner_for(tiny(*words.split(), "images_per_step=0"))
    before = learner.weights.clone()
    learner.step(random_batch(0, [1, 2]), 60)
    assert learner.skipped == 0 and not learner.weights.equal(before)


def test_priors_make_the_first_boxes_the_size_of_the_datas():
    experiment = tiny("ppfs", "data_priors=true")
    records = [Record.of(ROOT, (128, 128), [(0, 0, 32, 96)] * 5, [0, 0, 0, 0, 1])]
    experiment.initialise(model := experiment.build_model(2), records)
    boxes, scores = model.eval().decode(model(torch.rand(1, 3, 64, 64)))
    assert_close(to_centre_size(boxes)[0, 0, 2:], torch.tensor([16.0, 48.0]), atol=6, rtol=0)
    assert (scores[0, 0, 0] / scores[0, 0, 1]).item() == pytest.approx(4, rel=0.15)
