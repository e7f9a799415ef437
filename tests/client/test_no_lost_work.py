"""A later run loses nothing that an earlier one, or its user, made."""

import shutil
from pathlib import Path

import pytest

from abn_client.jobs.extracting import extract_all
from abn_client.jobs.inferring import InferOptions, infer_all
from abn_client.model_source import ModelSource
from abn_core.errors import AbnError
from abn_core.formats.features import find_features
from abn_core.presets import extractor_only
from abn_core.support.cache_folder import tree_stamp
from abn_export.build.exporter import ExportOptions, export_repository
from support.helpers import results, run


def infer_into(output, *paths, repository, **options):
    options = InferOptions(output_format=output.suffix[1:], output=output, **options)
    return infer_all(paths, ModelSource(repository), options, None, False)


@pytest.mark.parametrize("name", ["out.csv", "out.json", "out.vtt", "out.table"])
def test_a_rerun_never_wipes_corrections(name, videos, repository, other_repository, tmp_path):
    infer_into(output := tmp_path / name, videos / "video1.mp4", repository=repository)
    infer_into(output, videos / "video1.mp4", repository=other_repository)  # what we wrote is ours to replace
    output.write_bytes(corrected := output.read_bytes().replace(b"slide", b"glide", 1) + b"\n")
    with pytest.raises(AbnError, match="was edited"):
        infer_into(output, videos / "video1.mp4", repository=repository)
    assert output.read_bytes() == corrected


def test_another_video_joins_those_in_an_output(videos, repository, tmp_path):
    infer_into(tmp_path / "both.json", videos / "video1.mp4", videos / "video2.mp4", repository=repository)
    for name in ("video1.mp4", "video2.mp4"):
        infer_into(tmp_path / "out.json", videos / name, repository=repository)
    assert (tmp_path / "out.json").read_text() == (tmp_path / "both.json").read_text()
    (tmp_path / "out.json").unlink()
    infer_into(tmp_path / "out.json", videos / "video2.mp4", repository=repository)
    assert list(results(tmp_path / "out.json")) == ["video2"]

    infer_into(tmp_path / "out.vtt", videos / "video1.mp4", repository=repository)
    with pytest.raises(AbnError, match="holds the results of video1"):
        infer_into(tmp_path / "out.vtt", videos / "video2.mp4", repository=repository)
    with pytest.raises(AbnError, match="Give both in one call"):
        infer_into(
            tmp_path / "out.json",
            Path(shutil.copy(videos / "video3.mp4", tmp_path / "video2.mp4")),
            repository=repository,
        )


def test_another_extractor_replaces_no_features(videos, features, pretrained, tmp_path):
    stored = shutil.copytree(features, tmp_path / "features")
    before, other = tree_stamp(stored), tmp_path / "other"
    export_repository(extractor_only(str(pretrained / "key-frames.toml")), other, ExportOptions())
    with pytest.raises(AbnError, match="from another extractor"):
        extract_all([videos], ModelSource(other), stored, None)
    assert tree_stamp(stored) == before


def test_long_names_and_its_own_clips_do_not_upset_a_batch(dataset, repository, tmp_path):
    (folder := tmp_path / "videos").mkdir()
    keys = ["転" * 83, "転" * 82 + "倒", "z"]
    for key in keys:
        shutil.copy(dataset / "videos/video1.mp4", folder / f"{key}.mp4")
    assert extract_all([folder], ModelSource(repository), tmp_path / "features", None)
    assert sorted(find_features(tmp_path / "features")) == sorted(keys)
    for name in ("first.json", "second.json"):
        assert infer_into(tmp_path / name, folder, repository=repository, clips=folder)
        assert (sorted(results(tmp_path / name)), len(list(folder.iterdir()))) == (sorted(keys), 6)


@pytest.mark.parametrize("verb", [("extract",), ("infer", "--format", "vtt")])
def test_a_later_run_never_overwrites_a_namesakes_output(verb, dataset, repository, tmp_path):
    for folder, name in (("monday", "video1.mp4"), ("tuesday", "video2.mp4")):
        (tmp_path / folder).mkdir()
        shutil.copy(dataset / "videos" / name, tmp_path / folder / "camera.mp4")
    options = ("--repository", repository, "--output", tmp_path / "out")
    run("abn-client", *verb, tmp_path / "monday", *options)
    assert "Give both in one call" in run("abn-client", *verb, tmp_path / "tuesday", *options, status=1).stderr
