from pkgutil import resolve_name

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from abn_core.config import DetectorConfig, ExtractorConfig
from abn_core.errors import AbnError
from abn_core.model.attention import SetEncoder, adaptive_mask
from abn_core.model.extractors.boxes import best_after_nms, shared_area
from abn_core.model.extractors.faster_rcnn import StaticFasterRcnn
from abn_core.model.extractors.map_detector import cell_middles
from abn_core.model.extractors.motion import motion_map, optical_flow
from abn_core.model.pooling import grown, roi_align, select_agents
from abn_core.model.stage_modules import load_stages
from abn_core.motion_channels import MIRRORED_CHANNELS
from abn_core.parts import BACKBONES
from abn_core.presets import extractor_only
from abn_core.training.starter.persons import Examples, train_person_head
from support.tiny_models import RCNN


@given(st.integers(0, 1000), st.integers(2, 9))
def test_roi_align_equals_torchvision(seed, cells):
    torch.manual_seed(seed)
    feature_map, boxes = torch.randn(2, 5, cells, cells), torch.rand(2, 3, 2, 2).sort(dim=2).values.flatten(2)
    expected = torchvision.ops.roi_align(feature_map, list(boxes * cells), 7, sampling_ratio=2, aligned=True)
    torch.testing.assert_close(roi_align(feature_map, boxes).flatten(0, 1), expected.flatten(2).mT, atol=1e-4, rtol=0)


def test_the_largest_confident_boxes_become_agents():
    boxes = torch.tensor([[[0, 0, 1, 1], [0.4, 0.4, 0.5, 0.5], [0.2, 0.2, 0.7, 0.7], [0, 0, 0.9, 0.9]]])
    config = DetectorConfig(kind="detr", weights="", max_agents=3)
    chosen, scores = select_agents(boxes, torch.tensor([[0.4, 0.9, 0.6, 0.5]]), config)
    torch.testing.assert_close(scores, torch.tensor([[0.6, 0.9, 0]]))
    torch.testing.assert_close(grown(chosen)[0, [0, 2]], torch.tensor([[0.1, 0.15, 0.8, 0.75], [0, 0, 0, 0]]))


def test_set_encoder_equals_pytorchs_layer_and_gives_zero_for_nobody():
    torch.manual_seed(0)
    layer, encoder = torch.nn.TransformerEncoderLayer(16, 4, 8, batch_first=True).eval(), SetEncoder(16, 8, 4).eval()
    encoder.load_state_dict(
        {k.replace("self_attn.", "").replace("in_proj_", "in_proj."): v for k, v in layer.state_dict().items()}
    )
    tokens, mask = torch.randn(2, 4, 16), torch.tensor([[1.0, 0, 1, 0], [0, 0, 0, 0]])
    pooled, received = encoder(tokens, mask)
    torch.testing.assert_close(pooled[0], layer(tokens[:1, [0, 2]])[0].mean(dim=0))
    assert received[0, [0, 2]].sum().item() == pytest.approx(1)
    assert not pooled[1].any()


def test_adaptive_attention_keeps_the_strong_a_lone_actor_and_ties():
    norms = torch.tensor([[5, 1, 4.9, 9], [2, 9, 9, 9], [3, 3, 3, 9], [1, 1, 1, 1]])
    mask = torch.tensor([[1.0, 1, 1, 0], [1, 0, 0, 0], [1, 1, 1, 0], [0, 0, 0, 0]])
    kept = adaptive_mask(torch.zeros(4, 1), norms[..., None], mask)
    assert kept.tolist() == [[1, 0, 1, 0], [1, 0, 0, 0], [1, 1, 1, 0], [0, 0, 0, 0]]


def extractor(backbone=None, detector=None):
    return ExtractorConfig(
        sampling={"frames": 8}, backbone=backbone or {"kind": "xclip", "weights": ""}, detector=detector
    )


def texture(side):
    torch.manual_seed(0)
    return sum(F.interpolate(torch.rand(1, 1, cells, cells), size=side, mode="bicubic") for cells in (6, 14, 30)) / 3


@pytest.mark.parametrize(("right", "down"), [(0, 0), (1, 0), (-3, 2), (7, -5)])
def test_optical_flow_measures_a_shift(right, down):
    flow = optical_flow(texture(112)[0], texture(112)[0].roll((down, right), (1, 2)))
    np.testing.assert_allclose([each.median() for each in flow], [right, down], atol=0.1)


def test_motion_channels_of_a_mirrored_video_are_the_mirrored_channels():
    first = texture(112)[0]
    second = first.roll(1, 1)
    second[:, 20:60, 10:45] = first[:, 22:62, 13:48]
    plain, mirrored = motion_map(first, second, 7), motion_map(first.flip(2), second.flip(2), 7)
    torch.testing.assert_close(mirrored.flip(3), plain[:, MIRRORED_CHANNELS], atol=5e-3, rtol=0)


@pytest.mark.parametrize("kind", ["slowonly", "slowfast"])
def test_kinetics_resnets_load_and_match_pytorchvideo(kind, tmp_path):
    from pytorchvideo.models import hub

    torch.manual_seed(0)
    theirs = (hub.slow_r50 if kind == "slowonly" else hub.slowfast_r50)(pretrained=False).eval()
    for norm in (each for each in theirs.modules() if isinstance(each, torch.nn.BatchNorm3d)):
        norm.weight.data.uniform_(0.4, 0.8)  # its last ones start at zero, which would hide whole branches
        norm.running_mean.normal_(0, 0.1)
    torch.save({"model_state": theirs.state_dict()}, tmp_path / "weights.pyth")
    ours = resolve_name(BACKBONES[kind].location)(
        extractor({"kind": kind, "weights": str(tmp_path / "weights.pyth")})
    ).eval()
    frames = torch.randint(256, (1, 8, 64, 64, 3)).float()
    clip = ((frames / 255 - 0.45) / 0.225).permute(0, 4, 1, 2, 3)
    with torch.no_grad():
        maps = torch.nn.Sequential(*theirs.blocks[:5])(clip if kind == "slowonly" else [clip[:, :, [0, 7]], clip])
        expected = torch.cat([each.mean(dim=2) for each in ([maps] if kind == "slowonly" else maps)], dim=1)
        torch.testing.assert_close(ours(frames)["feature_map"], expected, atol=1e-4, rtol=1e-4)
    assert expected.shape[1] == {"slowonly": 2048, "slowfast": 2304}[kind]


def test_static_faster_rcnn_finds_torchvisions_people_from_the_published_key_names(pretrained, tmp_path):
    weights = torch.load(pretrained / "rcnn.pth")
    published = {
        k.replace("conv.0.0.", "conv.").replace(".0.weight", ".weight").replace(".0.bias", ".bias")
        if "fpn" in k or "rpn" in k
        else k: v
        for k, v in weights.items()
    }
    assert "backbone.fpn.inner_blocks.1.weight" in published
    torch.save(published, tmp_path / "published.pth")
    ours = StaticFasterRcnn(
        extractor(
            detector=DetectorConfig(
                weights=str(tmp_path / "published.pth"), **RCNN | {"height_pixels": 300, "width_pixels": 420}
            )
        )
    ).eval()
    theirs = ours.network
    theirs.transform.min_size, theirs.transform.max_size = (300,), 420
    theirs.rpn._pre_nms_top_n["testing"] = theirs.rpn._post_nms_top_n["testing"] = RCNN["region_proposals"]
    frame = (255 * texture(420).clamp(0, 1)).byte()[0, 0, :300, :, None].expand(1, 300, 420, 3)
    with torch.no_grad():
        expected, found = theirs(list(frame.permute(0, 3, 1, 2) / 255))[0], ours(frame)
    people = (expected["labels"] == 1).nonzero()[:10, 0]
    assert len(people) == 10
    torch.testing.assert_close(found["box_scores"][0, :10], expected["scores"][people], atol=1e-4, rtol=0)
    torch.testing.assert_close(
        found["boxes"][0, :10] * torch.tensor([420, 300] * 2), expected["boxes"][people], atol=0.05, rtol=0
    )


def test_the_map_detector_learns_where_a_person_is_and_finds_each_once():
    torch.manual_seed(0)
    corners = 0.6 * torch.rand(300, 1, 2)
    boxes = torch.cat([corners, corners + 0.35], dim=2) * (torch.arange(300) % 5 > 0)[:, None, None]
    cells = torch.cat([cell_middles(5, boxes.device) - 0.1, cell_middles(5, boxes.device) + 0.1], dim=1)
    covered = (shared_area(cells, boxes) / 0.04).reshape(300, 1, 5, 5)
    maps = 4 * covered * torch.randn(12, 1, 1) + 0.1 * torch.randn(300, 12, 5, 5)
    head = train_person_head(Examples(maps[:250], boxes[:250], torch.zeros(12)))
    found, logits = head(maps[250:])
    found, scores = best_after_nms(found, logits.sigmoid(), 25, 0.45)
    has_person = boxes[250:, 0, 2] > 0
    assert (scores > 0.5).sum(dim=1).tolist() == has_person.int().tolist()
    assert torchvision.ops.box_iou(found[:, 0], boxes[250:, 0]).diagonal()[has_person].min() > 0.6


def test_the_map_detector_refuses_the_map_of_another_backbone(pretrained):
    config = extractor_only(str(pretrained / "key-frames.toml"))
    assert list(load_stages(config, None)) == ["backbone", "detector", "fusion"]
    for change in ({"backbone": {"weights": str(pretrained / "clip")}}, {"detector": {"weights": "persons-1"}}):
        with pytest.raises(AbnError, match="reads the map of another backbone"):
            load_stages(config.changed(extractor=change), None)
