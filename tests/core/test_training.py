import json
import shutil
import subprocess

import numpy as np
import pytest
import safetensors.torch
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from abn_core.errors import AbnError
from abn_core.formats.checkpoint import STARTER, read_config
from abn_core.formats.features import FeatureSource, read_header, write_features
from abn_core.model.fusion import Fusion
from abn_core.model.network import load_network
from abn_core.proposals.segments import temporal_iou
from abn_core.training.fit import fit
from abn_core.training.splitting import FitOptions
from support.helpers import CLIP_ACTIONS, command, predicted, run, table


def weights(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


@pytest.fixture
def fit_arguments(pretrained, dataset, features):
    return (
        "fit",
        "--features",
        features,
        "--annotations",
        dataset / "annotations.json",
        "--preset",
        pretrained / "tiny.toml",
    )


def test_a_trained_model_finds_actions_in_a_longer_unseen_video(model, clip, checkpoint):
    found = table(model.infer(clip, top_k=10))[:, :2]
    assert temporal_iou(np.array(CLIP_ACTIONS), found).max(axis=1).min() > 0.7
    logged = EventAccumulator(str(checkpoint / "tensorboard")).Reload()
    assert [each.step for each in logged.Scalars("validation/AUC")] == [1, 2, 3, 4]


def test_resuming_after_a_kill_is_exact(fit_arguments, checkpoint, tmp_path):
    with subprocess.Popen(
        command("abn-train", *fit_arguments, "--output", tmp_path / "run"), stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if line.startswith("Epoch 2/4"))
        process.kill()
    assert "Resuming after epoch 2" in run("abn-train", *fit_arguments, "--output", tmp_path / "run").stderr
    states = [torch.load(each / "training-state.pt")["network"] for each in (tmp_path / "run", checkpoint)]
    torch.testing.assert_close(*states, atol=0, rtol=0)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(checkpoint), atol=0, rtol=0)


def test_two_processes_under_torchrun(fit_arguments, tmp_path):
    launch = (
        "--nproc-per-node",
        2,
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    )
    done = run("torchrun", *launch, "-m", "abn_core", *fit_arguments, "--epochs", 2, "--output", tmp_path / "run")
    assert done.stderr.count("Epoch 2/2") == 1
    assert torch.load(tmp_path / "run/training-state.pt")["best_score"] > 60


def test_fine_tuning_from_a_csv_holds_videos_out_and_takes_new_classes(features, checkpoint, tmp_path, caplog):
    caplog.set_level("INFO")
    (tmp_path / "labels.csv").write_text(
        "video,start,end,label\nvideo1.mp4,1,3,a\nvideo1.mp4,4,6,b\nvideo2.mp4,2,4,b\nvideo2.mp4,5,7,a\nlost,1,2,a\n"
    )
    options = FitOptions(start_from=checkpoint, training={"epochs": 1, "learning_rate": 1e-6, "stretch": 1.0})
    fit(features, tmp_path / "labels.csv", tmp_path / "tuned", options)
    assert read_config(tmp_path / "tuned").network.classes == ("a", "b")
    key = "boundary.matching.weight"
    torch.testing.assert_close(weights(tmp_path / "tuned")[key], weights(checkpoint)[key], atol=1e-4, rtol=0)
    for notice in ("1 of 2 are held out", "lost (", "labels.csv, row 6", "7 feature files have no annotations"):
        assert notice in caplog.text


def test_predict_then_evaluate(checkpoint, features, dataset, tmp_path):
    annotations, output = ("--annotations", dataset / "annotations.json"), tmp_path / "predictions.json"
    run(
        "abn-train",
        "predict",
        "--checkpoint",
        checkpoint,
        "--features",
        features,
        *annotations,
        "--nms",
        "hard",
        "--output",
        output,
    )
    scores = json.loads(run("abn-train", "evaluate", *annotations, "--predictions", output, "--format", "json").stdout)
    assert scores["AR@10"] > 50
    assert scores["mAP@0.5"] > 90


def test_no_model_is_overwritten(pretrained, dataset, features, checkpoint):
    for output, message in ((pretrained / "xclip", "already holds a model"), (checkpoint, "other data or settings")):
        before = (output / "model.safetensors").read_bytes()
        with pytest.raises(AbnError, match=message):
            fit(
                features,
                dataset / "annotations.json",
                output,
                FitOptions(str(pretrained / "tiny.toml"), training={"seed": 1}),
            )
        assert (output / "model.safetensors").read_bytes() == before


def test_only_a_remembered_scene_is_familiar():
    torch.manual_seed(0)
    config = load_network(STARTER).config.changed(fusion={"known_scenes": 2})
    fusion, width = Fusion(config), config.inputs.environment

    def prepared(look):
        rows = (look + 0.3 * torch.randn(6, width)).index_fill(1, torch.arange(width - config.inputs.motion, width), 0)
        return fusion.prepare({"environment": rows, "agents": rows[:, None], "agent_scores": torch.ones(6, 1)})

    kitchen, court, street = torch.randn(3, width)
    looks = [prepared(look)["environment"][:, : config.fusion.sketch_width].mean(dim=0) for look in (kitchen, court)]
    fusion.scenes.copy_(torch.nn.functional.normalize(torch.stack(looks), dim=1))
    assert [prepared(look)["familiarity"].mean() for look in (kitchen, court, street, kitchen + 3 * street)] == [
        1,
        1,
        0,
        0,
    ]


def test_the_shipped_checkpoint_is_small_and_opens():
    assert sum(path.stat().st_size for path in STARTER.iterdir()) < 8e6
    assert load_network(STARTER).config.fusion.agents


def changed_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def with_nan(folder):
    tensors = weights(folder)
    safetensors.torch.save_file(
        tensors | {"boundary.reduce.bias": tensors["boundary.reduce.bias"] * np.nan}, folder / "model.safetensors"
    )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda folder: changed_config(folder, lambda c: c["network"]["boundary"].update(colour=1)),
            "network.boundary.colour: unknown key",
        ),
        (
            lambda folder: changed_config(folder, lambda c: c.update(format_version=2, future=1)),
            "format version 2.*Upgrade",
        ),
        (
            lambda folder: changed_config(folder, lambda c: c["network"]["boundary"].update(map_width=9)),
            "wrong shape for boundary.reduce",
        ),
        (
            lambda folder: changed_config(folder, lambda c: c["network"]["boundary"].update(window_steps=10**6)),
            "window_steps.*512",
        ),
        (
            lambda folder: (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9]),
            "cut short",
        ),
        (with_nan, "NaN or infinite values in boundary.reduce.bias"),
    ],
)
def test_a_spoilt_checkpoint_names_the_cause(spoil, message, checkpoint, tmp_path):
    spoil(shutil.copytree(checkpoint, tmp_path / "copy"))
    with pytest.raises(AbnError, match=message):
        load_network(tmp_path / "copy")


def test_spoilt_features_name_the_cause(checkpoint, features, dataset, tmp_path):
    source = features / "video7.safetensors"
    streams, header, target = FeatureSource(source).read(), read_header(source), tmp_path / source.name
    spoilers = {
        "sampling.frame_gap_seconds is 0.1, not 0.2": lambda: write_features(
            target, streams, header.changed(extractor={"sampling": {"frame_gap_seconds": 0.1}})
        ),
        "NaN or infinite environment": lambda: write_features(
            target, streams | {"environment": streams["environment"] * np.nan}, header
        ),
        "9-d environment features, not 48-d": lambda: write_features(
            target, streams | {"environment": streams["environment"][:, :9].copy()}, header
        ),
        "cut short": lambda: target.write_bytes(source.read_bytes()[:-20]),
        "not a plain numeric array": lambda: (
            target.unlink(),
            np.save(target.with_suffix(".npy"), np.array([{}]), allow_pickle=True),
        ),
        "not both from": lambda: np.save(target.with_suffix(".npy"), streams["environment"]),
    }
    for message, spoil in spoilers.items():
        spoil()
        with pytest.raises(AbnError, match=message):
            predicted(checkpoint, tmp_path, dataset / "annotations.json", 5)
