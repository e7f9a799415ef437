import csv
import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from abn_client import DamagedVideoError, Proposal, Result
from abn_client.outputs.clips import cut_clips
from abn_client.outputs.listing import Listing
from abn_client.outputs.rendering import FORMATS
from abn_core.errors import AbnError
from support.footage import action_video, clock_image, write_video
from support.helpers import result_of, run

HOSTILE = '=1+1 </script><img src=x onerror="alert(1)"> --> \x1b[2J&'


def rendered(name, result, key=HOSTILE):
    return FORMATS[name].render([Listing(key, result, result.proposals)])


def test_names_and_labels_stay_text(tmp_path):
    result = Result(tmp_path, 4000, [Proposal(59.9996, 3725.5, 0.5, HOSTILE, 0.25)], 0.3, "f")
    assert list(csv.reader(io.StringIO(rendered("csv", result))))[1] == [
        f"'{HOSTILE}",
        "60.0",
        "3725.5",
        f"'{HOSTILE}",
        "0.5",
        "0.25",
    ]
    assert json.loads(rendered("json", result))["results"][HOSTILE] == [
        {"segment": [60, 3725.5], "score": 0.5, "label": HOSTILE, "event": True}
    ]
    cue = rendered("vtt", result).split("\n\n")[1]
    assert cue.startswith("00:01:00.000 --> 01:02:05.500\n=1+1 &lt;/script&gt;")
    assert cue.count("-->") == 1
    assert "\x1b" not in rendered("table", result)


def test_highlights_are_confident_and_distinct(tmp_path):
    proposals = [Proposal(10, 20, 0.9), Proposal(12, 16, 0.8), Proposal(1, 11, 0.5), Proposal(30, 40, 0.1)]
    result = Result(tmp_path, 50, proposals, 0.3, "f")
    assert result.highlights() == [proposals[2], proposals[0]]
    assert result.highlights(0.05)[-1] == proposals[3]


def test_the_command_line_lists_more_on_request(repository, clip):
    table = run("abn-client", "infer", clip, "--repository", repository, "--timings")
    assert table.stdout.count("slide") == 5
    assert "backbone" in table.stderr
    assert run("abn-client", "infer", clip, "--repository", repository, "--top-k", 12).stdout.count("slide") == 12
    assert "No event" in run("abn-client", "infer", clip, "--repository", repository, "--min-score", 1).stdout


def test_labels_from_a_list_a_file_or_a_query(repository, model, clip, tmp_path):
    (tmp_path / "labels.txt").write_bytes("\ufeff# mine\r\nrun\r\n\r\n sit down \r\n".encode())
    outputs = [
        run("abn-client", "infer", clip, "--repository", repository, "--format", "json", "--labels", each).stdout
        for each in ("run, sit down", tmp_path / "labels.txt")
    ]
    assert outputs[0] == outputs[1]
    assert {each["label"] for each in json.loads(outputs[0])["results"]["clip"]} <= {"run", "sit down"}
    ranked = model.infer(clip, query="a square", top_k=7).proposals
    assert [each.score for each in ranked] == sorted((each.score for each in ranked), reverse=True)
    assert (len(ranked), ranked[0].label) == (7, "a square")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--top-k", 10**9), "100000"),
        (("--labels", ",".join(f"{i:x}" for i in range(20001))), "the limit is 20000"),
        (("--labels", "z" * 500), "longer than 30 tokens"),
        (("--labels", " , "), "names no label"),
        (("--labels", "a", "--query", "b"), "not both"),
        (("--url", "127.0.0.1:1"), "only one of"),
    ],
    ids=range(6),
)
def test_wrong_calls_exit_with_2(options, message, repository, clip):
    assert message in run("abn-client", "infer", clip, "--repository", repository, *options, status=2).stderr


def test_an_output_never_replaces_a_users_file(repository, clip, tmp_path):
    video = shutil.copy(clip, tmp_path)
    (notes := tmp_path / "labels.csv").write_text("video,start,end,label\n")
    for target, cause in ((video, "is an input"), (notes, "did not write it")):
        assert (
            cause in run("abn-client", "infer", video, "--repository", repository, "--output", target, status=1).stderr
        )
    assert (notes.read_text(), (tmp_path / "clip.mp4").read_bytes()) == ("video,start,end,label\n", clip.read_bytes())
    (taken := tmp_path / "clip_00001.00-00002.00.mp4").write_bytes(clip.read_bytes())
    with pytest.raises(AbnError, match="did not write it"):
        cut_clips(result_of(clip), "clip", [Proposal(1, 2, 1)], taken.parent)


def test_a_folder_gets_one_subtitle_file_a_video(repository, dataset, tmp_path):
    run(
        "abn-client",
        "infer",
        dataset / "videos",
        "--repository",
        repository,
        "--format",
        "vtt",
        "--output",
        tmp_path / "vtt",
        "--clips",
        tmp_path / "clips",
    )
    cues = sum(path.read_text().count("-->") for path in (tmp_path / "vtt").iterdir())
    assert (len(list((tmp_path / "vtt").iterdir())), len(list((tmp_path / "clips").iterdir()))) == (9, cues)
    assert cues >= 8


def test_very_short_and_damaged_videos_through_the_api(model, tmp_path):
    for seconds in (0.2, 1):
        result = model.infer(action_video(tmp_path / "short.mp4", seconds, [(0, 0.5)]))
        assert 0 <= result.proposals[0].start_seconds < result.proposals[0].end_seconds <= seconds + 1e-9
    whole = action_video(tmp_path / "whole.mkv", 8, [(1, 3)]).read_bytes()
    (tmp_path / "cut.mkv").write_bytes(whole[: len(whole) * 4 // 5])
    with pytest.raises(DamagedVideoError, match="cut short") as caught:
        model.infer(tmp_path / "cut.mkv")
    assert caught.value.result.proposals[0].start_seconds == pytest.approx(1, abs=0.5)


def test_reusing_answers_for_frames_that_repeat_changes_nothing(model, tmp_path, monkeypatch):
    times = [*np.arange(0, 2, 0.1), *np.arange(30, 33, 0.1)]
    path = write_video(tmp_path / "held.mkv", ((each, clock_image(each)) for each in times), rate=1000)
    reused = model.pipeline.extract(path)[0]
    monkeypatch.setattr("abn_client.pipeline.snippet_stream._is_unchanged", lambda *_: False)
    for name, array in model.pipeline.extract(path)[0].items():
        np.testing.assert_allclose(reused[name], array, atol=2e-3, rtol=2e-3)


def test_the_page_plays_seeks_and_shows_agents(model, clip, tmp_path):
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH")
    result = model.infer(clip)
    near_miss = Proposal(37, 39, result.confident_score / 2)
    result = replace(result, proposals=[*(replace(each, label=HOSTILE) for each in result.events), near_miss])
    (tmp_path / "page.html").write_text(rendered("html", result))
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page, surprises = browser.new_page(), []
        page.on("dialog", surprises.append)
        page.on("pageerror", surprises.append)
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or surprises.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        page.wait_for_function("() => document.querySelector('video').readyState >= 2")
        assert page.evaluate("video.duration") == pytest.approx(40, abs=0.1)
        for selector, index in (("#lanes button", 2), ("#list button", 4)):
            page.locator(f"{selector}:visible").nth(index).click()
            assert page.evaluate("video.currentTime") == pytest.approx(result.proposals[index].start_seconds, abs=0.01)
        page.wait_for_selector("#list button.now")
        assert sum(int(each[:-1]) for each in page.locator(".agent").all_inner_texts()) == pytest.approx(100, abs=3)
        assert page.locator("h1").text_content() == HOSTILE
        assert page.locator("polyline").count() == 2
        for threshold, count in (("0.05", 6), ("1", 0)):
            page.locator("#threshold").fill(threshold)
            assert (
                page.locator("#list button:visible").count() == page.locator("#lanes button:visible").count() == count
            )
        assert not surprises


def test_a_wrong_file_gets_one_line_before_any_model_is_fetched(tmp_path, monkeypatch):
    monkeypatch.setenv("ABN_CACHE", str(tmp_path / "cache"))
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "notes.mp4").write_text("not a video")
    for name, cause in (("missing.mp4", "does not exist"), ("empty.mp4", "is empty"), ("notes.mp4", "is not a video")):
        (line,) = run("abn-client", "infer", tmp_path / name, status=1).stderr.splitlines()
        assert cause in line
    assert not (tmp_path / "cache").exists()
