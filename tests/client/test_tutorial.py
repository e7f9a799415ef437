"""The tutorial's loop, as it is written there, with tiny pretrained models."""

import json
import re
import shlex
import shutil

import pytest

from abn_core.formats.checkpoint import read_split
from support.helpers import ROOT, run, saved

LOOP = (ROOT / "docs/tutorial.md").read_text().partition("## Label less")[2]


@pytest.fixture
def project(dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    database, rows = json.loads((dataset / "annotations.json").read_text())["database"], ["video,start,end,label"]
    for folder in ("first", "rest", "labels"):
        (tmp_path / folder).mkdir()
    for index in range(9):
        shutil.copy(dataset / f"videos/video{index}.mp4", "first" if 1 <= index <= 5 else "rest")
    for index in range(1, 6):
        rows.append("video{},{},{},slide".format(index, *database[f"video{index}"]["annotations"][0]["segment"]))
    saved(tmp_path / "labels", "\n".join(rows))
    return tmp_path


def review(project):
    """Accepts the pre-annotations of all videos but one, as Label Studio would export them."""
    tasks = sorted(json.loads((project / "tasks.json").read_text()), key=lambda task: task["data"]["video_name"])
    assert [len(task["predictions"][0]["result"]) for task in tasks] == [0, 1, 1, 1]
    for task in tasks[:-1]:
        task["annotations"] = [{"result": task["predictions"][0]["result"], "was_cancelled": False}]
    saved(project / "labels", json.dumps(tasks), "corrected.json")


def learned_from(checkpoint):
    split = read_split(checkpoint)
    return sorted(split.training | split.validation)


def test_the_loop_from_the_command_line(project, pretrained):
    for number, block in enumerate(re.findall(r"(?s)```sh\n(.*?)```", LOOP)):
        if number:
            review(project)
        for line in block.splitlines():
            run(*shlex.split(line), *([] if " infer " in line else ["--preset", pretrained / "tiny.toml"]))
    assert learned_from(project / "model-2") == [f"video{index}" for index in range(8)]
    assert 'value="slide"' in (project / "tasks.config.xml").read_text()


def test_the_loop_in_python(project, pretrained, capsys):
    (block,) = re.findall(r"(?s)```python\n(.*?)```", LOOP)
    assert len(block.splitlines()) <= 10
    block = re.sub(r'("model-\d")', rf"\1, preset={str(pretrained / 'tiny.toml')!r}", block)
    exec(block, {"input": lambda _: review(project)})
    assert learned_from(project / "model-2") == [f"video{index}" for index in range(8)]
    assert "'value': 100.0" in capsys.readouterr().out
