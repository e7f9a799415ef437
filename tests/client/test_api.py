"""`abn-client api`, as a process on loopback."""

import json
import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import requests

from abn_core.formats.repository import Repository
from abn_export.triton.server import Ports, serving
from support.footage import action_video, write_video
from support.helpers import message, run, running, wait_for

TOKEN = "correct-horse"


@contextmanager
def abn_api(folder, *arguments, **variables):
    port = Ports.free().http
    environment = os.environ | {"TMPDIR": str(folder), "ABN_CORES": "1"} | variables
    with running("abn-client", "api", "--port", port, *arguments, env=environment) as process:
        message(process, "Ready")
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", port=port, folder=folder, process=process)
        process.terminate()
        assert "Traceback" not in process.communicate()[1]
    assert (process.returncode, list(folder.glob("abn-api-*"))) == (0, [])


@pytest.fixture(scope="module")
def api(repository, tmp_path_factory):
    options = ("--repository", repository, "--max-upload", 20, "--max-queue", 2)
    with abn_api(tmp_path_factory.mktemp("uploads"), *options) as started:
        yield started


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    """Hours on screen in a few frames, so that it is still running when the test acts."""
    frames = ((600.0 * index, np.full((48, 64, 3), 4 * index, np.uint8)) for index in range(60))
    return write_video(tmp_path_factory.mktemp("long") / "long.mp4", frames, rate=1)


def post(api, video, route="infer", name=None, headers=None, **fields):
    files = {"video": (name or video.name, video.read_bytes())}
    return requests.post(f"{api.url}/v1/{route}", fields, files=files, headers=headers, timeout=120)


def metric(api, name):
    lines = requests.get(f"{api.url}/metrics").text.splitlines()
    return next((float(line.split()[-1]) for line in lines if line.startswith(name + " ")), 0)


def is_idle(api):
    return metric(api, "abn_api_active_videos") == 0 and not list(api.folder.glob("*/*.upload"))


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top-k": 3, "labels": "run, sit down"},
        {"min-score": 0.05, "format": "csv"},
        {"query": "run", "max-window": 4},
    ],
)
def test_curl_gets_what_the_command_line_prints(options, api, repository, clip):
    fields = [each for name, value in options.items() for each in ("-F", f"{name}={value}")]
    curl = ["curl", "-fsS", "--noproxy", "*", "-F", f"video=@{clip}", *fields, f"{api.url}/v1/infer"]
    body = subprocess.run(curl, capture_output=True, check=True, encoding="utf-8-sig").stdout
    flags = [f"--{name}={value}" for name, value in ({"format": "json"} | options).items()]
    assert body == run("abn-client", "infer", clip, "--repository", repository, *flags).stdout
    wait_for(lambda: is_idle(api) and not list(api.folder.glob("*/*.result")))


def test_callers_at_once_each_get_their_own_video(api, model, dataset):
    videos = sorted((dataset / "videos").iterdir())[1:5]
    with ThreadPoolExecutor(4) as pool:
        for video, answer in zip(videos, pool.map(lambda each: post(api, each, top_k=1), videos), strict=True):
            (row,) = answer.json()["results"][video.stem]
            assert row["score"] == pytest.approx(model.infer(video, top_k=1).proposals[0].score, abs=1e-3)
    wait_for(lambda: is_idle(api))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"top_k": "many"}, "top_k: Input should be a valid integer"),
        ({"output": "stolen.json"}, "output: unknown key"),
        ({"labels": "a", "query": "b"}, "Give `labels` or `query`, not both"),
        ({"format": "pdf"}, "Unknown format"),
        ({"min_score": "nan"}, "min_score"),
        ({"recall": 0.9}, "not calibrated"),
        ({"query": "word " * 200}, "Shorten it"),
        ({"top_k": [1, 2]}, "given twice"),
    ],
)
def test_a_wrong_option_is_named(fields, cause, api, clip):
    answer = post(api, clip, **fields)
    assert (answer.status_code, cause in answer.json()["detail"]) == (422, True), answer.text


def test_a_bad_video_is_named_as_the_caller_knows_it(api, tmp_path):
    (text := tmp_path / "notes.mp4").write_text("no video")
    assert post(api, text).json()["detail"].startswith("notes.mp4 is not a video")
    whole = action_video(tmp_path / "cut.mkv", 20, [(1, 3)]).read_bytes()
    (tmp_path / "cut.mkv").write_bytes(whole[: len(whole) // 2])
    answer = post(api, tmp_path / "cut.mkv")
    assert (answer.status_code, bool(answer.json()["result"]["results"]["cut"])) == (422, True)
    assert str(api.folder) not in answer.text


def test_it_takes_no_path_and_reads_no_file_of_the_server(api, clip, tmp_path):
    assert requests.post(f"{api.url}/v1/infer", files={"video": (None, str(clip))}).status_code == 422
    assert requests.post(f"{api.url}/v1/infer", json={"video": str(clip)}).status_code == 415
    (secret := tmp_path / "s.txt").write_text("hunter\n")
    assert "hunter" not in post(api, clip, labels=str(secret)).text
    assert list(post(api, clip, name="../../up/évasion.mp4").json()["results"]) == ["évasion"]
    assert not list(api.folder.parent.rglob("évasion*"))


def test_an_oversized_or_broken_upload_is_refused_and_leaves_nothing(api):
    url, form = f"{api.url}/v1/infer", {"Content-Type": "multipart/form-data; boundary=b"}
    opening = b'--b\r\nContent-Disposition: form-data; name="video"; filename="a"\r\n\r\n'
    assert requests.post(url, files={"video": ("a", bytes(21_000_000))}).status_code == 413
    assert requests.post(url, iter([opening, *[bytes(1_000_000)] * 21]), headers=form).status_code == 413
    assert requests.post(url, {"query": "a" * 2_000_000}, files={"video": ("a", b"a")}).status_code == 413
    assert requests.post(url, opening + b"half", headers=form).status_code == 400
    assert requests.post(url, b"nonsense", headers=form).status_code == 400
    wait_for(lambda: is_idle(api))


def test_a_job_gives_the_same_result_and_can_be_deleted(api, clip):
    submitted = post(api, clip, "jobs", top_k=5)
    url = api.url + submitted.headers["Location"]
    wait_for(lambda: requests.get(url).json()["state"] == "done")
    assert (submitted.status_code, requests.get(url).json()["progress"]) == (202, 1)
    assert requests.get(f"{url}/result").json() == post(api, clip, top_k=5).json()
    requests.delete(url)
    assert requests.get(url).status_code == 404
    wait_for(lambda: not list(api.folder.glob("*/*.result")))


def test_a_full_queue_refuses_and_cancelling_makes_room(api, long_video, clip):
    urls = [api.url + post(api, long_video, "jobs").headers["Location"] for _ in range(4)]
    assert 0 < wait_for(lambda: requests.get(urls[0]).json()["progress"]) < 1
    assert [requests.get(url).json()["state"] for url in urls[2:]] == ["queued"] * 2
    assert requests.get(f"{urls[0]}/result").status_code == 409
    refused = post(api, clip)
    assert (refused.status_code, int(refused.headers["Retry-After"]) > 0) == (429, True)
    for url in urls:
        requests.delete(url)
    wait_for(lambda: is_idle(api))
    assert {requests.get(url).json()["state"] for url in urls} == {"cancelled"}
    assert post(api, clip).ok


@pytest.mark.parametrize("share", [0.5, 1])
def test_a_caller_who_leaves_frees_the_work(share, api, long_video):
    prepared = requests.Request("POST", f"{api.url}/v1/infer", files={"video": long_video.read_bytes()}).prepare()
    head = "".join(f"{name}: {value}\r\n" for name, value in prepared.headers.items())
    done_before = metric(api, 'abn_api_videos_total{state="done"}')
    with socket.create_connection(("127.0.0.1", api.port)) as caller:
        body = prepared.body[: int(share * len(prepared.body))]
        caller.sendall(f"POST /v1/infer HTTP/1.1\r\nHost: localhost\r\n{head}\r\n".encode() + body)
        wait_for(lambda: metric(api, "abn_api_active_videos"))
    wait_for(lambda: is_idle(api))
    assert metric(api, 'abn_api_videos_total{state="done"}') == done_before


def test_other_sites_pages_cannot_call_it(api, clip):
    for headers in ({"Origin": "https://elsewhere.test"}, {"Host": "elsewhere.test"}):
        assert post(api, clip, headers=headers).status_code == 403


def test_it_documents_itself(api, model):
    paths = requests.get(f"{api.url}/openapi.json").json()["paths"]
    form = paths["/v1/infer"]["post"]["requestBody"]["content"]["multipart/form-data"]["schema"]
    assert {"video", "labels", "top_k"} < set(form["properties"])
    assert requests.get(f"{api.url}/ready").json() == {"model": model.pipeline.manifest.fingerprint}


def test_beyond_loopback_it_does_not_start_without_a_token(repository):
    done = run("abn-client", "api", "--repository", repository, "--host", "0.0.0.0", status=2)
    assert "Set ABN_API_TOKEN" in done.stderr


def test_before_triton_with_a_token_and_without_torch(repository, model, clip, tmp_path):
    for name in ("torch", "transformers", "onnx", "sklearn"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not in the image')")
    (left_over := tmp_path / "abn-api-killed").mkdir()
    (left_over / "lock").touch()
    with ExitStack() as triton:
        url = triton.enter_context(serving(Repository.open(repository))).url()
        with abn_api(tmp_path, "--url", url, ABN_API_TOKEN=TOKEN, PYTHONPATH=str(tmp_path)) as api:
            for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": TOKEN}):
                assert post(api, clip, headers=headers).status_code == 401
            assert requests.get(f"{api.url}/metrics").status_code == 401
            allowed = {"Authorization": f"Bearer {TOKEN}"}
            rows = post(api, clip, headers=allowed, top_k=3).json()["results"]["clip"]
            expected = [each.score for each in model.infer(clip, top_k=3).proposals]
            assert [each["score"] for each in rows] == pytest.approx(expected, abs=1e-3)
            assert post(api, clip, headers=allowed, format="html", labels="a,sit down").ok
            triton.close()
            assert [requests.get(f"{api.url}/{path}").status_code for path in ("health", "ready")] == [200, 503]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_takes_a_dropped_video_and_words(api, clip):
    from playwright.sync_api import expect, sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(api.url)
        make = "bytes => { const t = new DataTransfer(); t.items.add(new File([new Uint8Array(bytes)], %s)); return t }"
        for content, name in ((b"text", "notes.txt"), (clip.read_bytes(), "<b>clip.mp4")):
            dropped = page.evaluate_handle(make % json.dumps(name), list(content))
            page.dispatch_event("#drop", "drop", {"dataTransfer": dropped})
            page.fill("#words", "run, sit down")
            page.click("#find")
            if content == b"text":
                expect(page.locator("#status")).to_contain_text("notes.txt is not a video", timeout=60_000)
        result = page.frame_locator("iframe")
        expect(result.locator("h1")).to_have_text("<b>clip", timeout=60_000)
        expect(result.locator("video")).to_have_js_property("readyState", 4, timeout=60_000)
    wait_for(lambda: not list(api.folder.glob("*/*.result")))
