from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from abn_bench.baselines.dense import DenseBoundary
from abn_core.errors import AbnError
from abn_core.model.heads.boundary.settings import BoundaryConfig
from abn_core.model.importing import import_checkpoint
from abn_core.model.network import load_network
from support.helpers import run

SMALL = BoundaryConfig(window_steps=10, max_duration_steps=10, temporal_width=8, matching_width=8, map_width=4, bins=4)


def authors_model(has_objects):
    torch.manual_seed(0)
    fusers = ["agents_fuser", "agents_environment_fuser"] + ["objs_fuser", "objs_environment_fuser"] * has_objects
    layers = {name: nn.ModuleDict({"layers": nn.ModuleList([nn.TransformerEncoderLayer(16, 4, 8)])}) for name in fusers}
    linears = {"env_linear": nn.Linear(12, 16), "agent_linear": nn.Linear(12, 16), "obj_linear": nn.Linear(6, 16)}
    return nn.ModuleDict(
        {"event_detector": DenseBoundary(16, SMALL)} | layers | (linears if has_objects else {})
    ).eval()


@pytest.mark.parametrize("has_objects", [False, True])
def test_the_authors_checkpoints_compute_the_same(has_objects, tmp_path):
    theirs = authors_model(has_objects)
    torch.save(
        {"state_dict": nn.ModuleDict({"module": theirs}).state_dict(), "score": np.float64(1), "epoch": 3},
        tmp_path / "a.pth",
    )
    with pytest.raises(AbnError, match="--attention"):
        import_checkpoint(tmp_path / "a.pth", tmp_path / "out", None, None, with_extractor=False)
    import_checkpoint(tmp_path / "a.pth", tmp_path / "out", None, "soft", with_extractor=False)
    network, width = load_network(tmp_path / "out"), 12 if has_objects else 16
    streams = {
        "environment": torch.randn(10, width),
        "agents": torch.randn(10, 3, width),
        "objects": torch.randn(10, 2, 6),
    }
    streams |= {"agent_scores": torch.ones(10, 3), "object_scores": torch.ones(10, 2)}

    def encoded(name, tokens):
        return theirs[name].layers[0](tokens.transpose(0, 1)).mean(dim=0)

    def projected(name, stream):
        return theirs[name](streams[stream]) if has_objects else streams[stream]

    parts = [projected("env_linear", "environment"), encoded("agents_fuser", projected("agent_linear", "agents"))]
    parts += [encoded("objs_fuser", projected("obj_linear", "objects"))] if has_objects else []
    expected = theirs["event_detector"](encoded("agents_environment_fuser", torch.stack(parts, dim=1))[None])
    torch.testing.assert_close(network.boundary(network.fusion(streams)["feature"][None]), expected)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_refusals(tmp_path):
    good = DenseBoundary(16, SMALL).state_dict()
    start_end = good["sample_mask"].reshape(10, 4, 10, 10) * torch.ones(10, 10).triu()
    cases = {
        "could run code": {"state_dict": good, "meta": Touches(tmp_path / "ran")},
        "JJBOY": good | {"sample_mask": start_end.flatten(1)},
        "unknown keys extra.weight": good | {"extra.weight": torch.ones(1)},
        "lacks boundary.trunk.end.2.bias": {key: value for key, value in good.items() if key != "x_1d_e.2.bias"},
        "not a BMN, ABN or AOE-Net": nn.Linear(2, 2).state_dict(),
    }
    for message, content in cases.items():
        torch.save(content, tmp_path / "a.pth")
        with pytest.raises(AbnError, match=message):
            import_checkpoint(tmp_path / "a.pth", tmp_path / "out", None, None, with_extractor=False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.pth"]


def test_the_import_command_gives_a_checkpoint_that_computes_the_same(tmp_path):
    torch.manual_seed(0)
    theirs, features = DenseBoundary(16, SMALL), torch.randn(1, 10, 16)
    torch.save({"state_dict": theirs.state_dict()}, tmp_path / "bmn.pth")
    assert "decoding of bmn" in run("abn-train", "import", "bmn.pth", "--output", "bmn", cwd=tmp_path).stderr
    torch.testing.assert_close(load_network(str(tmp_path / "bmn")).boundary(features), theirs(features))
