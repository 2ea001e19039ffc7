"""Our RT-DETR-R18 beside Hugging Face's, with the same weights."""

import re

import pytest
import torch
from torch.testing import assert_close

from common.boxes import to_centre_size
from ffmde.experiment import DETRExperiment
from ffmde.matcher import match
from tests.helpers import random_batch, randomise_norms

transformers = pytest.importorskip("transformers")

RENAMES = [  # ours -> theirs, applied in order
    (r"^backbone\.stem", "backbone.model.embedder.embedder"),
    (r"^backbone\.stages\.(\d)", r"backbone.model.encoder.stages.\1.layers"),
    (r"\.first\.", ".layer.0."),
    (r"\.second\.", ".layer.1."),
    (r"^(backbone.*)\.conv\.", r"\1.convolution."),
    (r"^(backbone.*)\.norm\.", r"\1.normalization."),
    (r"^neck\.lateral3", "encoder_input_proj.0"),
    (r"^neck\.lateral4", "encoder_input_proj.1"),
    (r"^top\.0", "encoder_input_proj.2"),
    (r"^decoder\.projections", "decoder_input_proj"),
    (r"(input_proj\.\d)\.conv", r"\1.0"),
    (r"(input_proj\.\d)\.norm", r"\1.1"),
    (r"^top\.1", "encoder.aifi.0.layers.0"),
    (r"^top\.2", "encoder.lateral_convs.0"),
    (r"^neck\.after_y4", "encoder.lateral_convs.1"),
    (r"^neck\.down(\d)", lambda m: f"encoder.downsample_convs.{int(m[1]) - 3}"),
    (r"^neck\.(y4|o3)", lambda m: f"encoder.fpn_blocks.{int(m[1] == 'o3')}"),
    (r"^neck\.(o4|o5)", lambda m: f"encoder.pan_blocks.{int(m[1] == 'o5')}"),
    (r"\.(enter|large)\.", ".conv1."),
    (r"\.(bypass|small)\.", ".conv2."),
    (r"\.leave\.", ".conv3."),
    (r"\.blocks\.", ".bottlenecks."),
    (r"\.(self_)?attention\.", ".self_attn."),
    (r"self_attn\.(value|output)", lambda m: f"self_attn.{m[1][0]}_proj"),
    (r"cross_attention\.(value|output)", r"encoder_attn.\1_proj"),
    (r"cross_attention\.offsets", "encoder_attn.sampling_offsets"),
    (r"cross_attention\.weights", "encoder_attn.attention_weights"),
    (r"attention_norm|norms\.0", "self_attn_layer_norm"),
    (r"norms\.1", "encoder_attn_layer_norm"),
    (r"output_norm|norms\.2", "final_layer_norm"),
    (r"feed_forward\.(\d)", lambda m: f"mlp.fc{int(m[1]) // 2 + 1}"),
    (r"(position|box_heads\.\d)\.(\d)", lambda m: f"{m[1]}.layers.{int(m[2]) // 2}"),
    (r"decoder\.position", "decoder.query_pos_head"),
    (r"decoder\.encode\.", "enc_output."),
    (r"decoder\.label_embedding", "denoising_class_embed"),
    (r"decoder\.class_heads\.0", "enc_score_head"),
    (r"decoder\.box_heads\.0", "enc_bbox_head"),
    (r"class_heads\.(\d)", lambda m: f"class_embed.{int(m[1]) - 1}"),
    (r"box_heads\.(\d)", lambda m: f"bbox_embed.{int(m[1]) - 1}"),
]


def their_model(ours):
    state = {}
    for name, tensor in ours.state_dict().items():
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        if "query_key" in name:
            state |= {
                name.replace("query_key", part): half for part, half in zip(("q_proj", "k_proj"), tensor.chunk(2))
            }
        else:
            state[name] = tensor
    resnet = transformers.RTDetrResNetConfig(
        depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic", out_indices=[2, 3, 4]
    )
    config = transformers.RTDetrConfig(
        backbone_config=resnet,
        encoder_in_channels=[128, 256, 512],
        hidden_expansion=0.5,
        decoder_layers=3,
        num_labels=3,
        num_queries=50,
        freeze_backbone_batch_norms=False,
    )
    model = transformers.RTDetrForObjectDetection(config)
    model.model.load_state_dict(state)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eps = 1e-3
    return model


@pytest.fixture
def models():
    ours = randomise_norms(DETRExperiment(queries=50).build_model(3))
    with torch.no_grad():
        for parameter in ours.decoder.parameters():  # layers that start at zero would hide mistakes
            parameter.add_(0.02 * torch.randn_like(parameter))
        for module in ours.modules():
            module.momentum = 1.0
        ours.train()(torch.rand(4, 3, 128, 128))  # statistics that fit, or the signal fades and all tokens score alike
    return ours, their_model(ours)


@pytest.mark.parametrize("size", [(128, 128), (96, 192)])
def test_inference(models, size):
    images = torch.rand(2, 3, *size)
    ours, theirs = (model.eval()(images) for model in models)
    assert_close((ours.logits[0], ours.boxes[0]), (theirs.logits, theirs.pred_boxes), atol=1e-3, rtol=0)


def test_training_outputs_matches_and_losses(models):
    batch = random_batch(0, [3, 5], side=128)
    images, targets = batch.images, batch.targets
    shares = targets._replace(boxes=targets.boxes / 128)
    labels = [{"class_labels": k[valid], "boxes": to_centre_size(b[valid])} for b, k, valid in zip(*shares)]
    theirs = models[1].train()(images, labels=labels)
    ours = models[0].train()(images, *models[0].prompts(targets, (128, 128)))
    (noisy_logits, logits), (noisy_boxes, boxes) = (
        x.transpose(0, 1).split([200, 50], 2)
        for x in (theirs.intermediate_logits, theirs.intermediate_reference_points)
    )
    assert_close(ours.logits, torch.cat([theirs.enc_topk_logits[None], logits]), atol=1e-3, rtol=0)
    assert_close(ours.boxes, torch.cat([theirs.enc_topk_bboxes[None], boxes]), atol=1e-4, rtol=0)

    from transformers.loss.loss_rt_detr import RTDetrHungarianMatcher

    wanted = match(ours.logits, ours.boxes, targets, ours.extent)
    for index in range(len(ours.logits)):
        predictions = {"logits": ours.logits[index], "pred_boxes": ours.boxes[index]}
        for image, (queries, owners) in enumerate(RTDetrHungarianMatcher(models[1].config)(predictions, labels)):
            assert wanted.valid[index, image].nonzero()[:, 0].equal(queries)
            assert wanted.boxes[index, image, queries].equal(targets.boxes[image, owners])

    # The noise is random, so our criterion is given their denoising predictions.
    losses = DETRExperiment().build_criterion()(
        ours._replace(denoised=ours.denoised._replace(logits=noisy_logits, boxes=noisy_boxes)), batch
    )
    for name, key in (("class", "vfl"), ("l1", "bbox"), ("giou", "giou")):
        own = sum(value for term, value in theirs.loss_dict.items() if key in term and "dn" not in term)
        assert_close(losses[name], own, atol=0, rtol=1e-4)
    assert_close(sum(losses.values()), theirs.loss, atol=0, rtol=1e-4)
