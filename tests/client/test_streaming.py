import http.server
import json
import shutil
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from abn_client.pipeline.live_proposer import LiveProposer
from abn_client.video.live import LiveOptions
from abn_core.errors import AbnError
from abn_core.proposals.events import EventRule, mark_events
from abn_core.proposals.search import propose
from abn_core.proposals.suppression import Quota
from abn_core.proposals.windows import Timeline
from abn_export.triton.server import Ports
from support.footage import action_video
from support.helpers import CLIP_ACTIONS, command, run

MIN_SCORE = 0.02


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return action_video(tmp_path_factory.mktemp("live") / "camera.ts", 40, CLIP_ACTIONS, options={"g": "10"})


@pytest.fixture(scope="module")
def expected(model, recording):
    return proposal_rows(model.infer(recording, min_score=MIN_SCORE, max_window_seconds=10).events)


def proposal_rows(found):
    return in_time_order([(each.start_seconds, each.end_seconds, each.score) for each in found])


def in_time_order(rows):
    return np.array(sorted(np.round(rows, 3).tolist()))


def proposals(lines):
    return in_time_order([(*line["segment"], line["score"]) for line in lines if line["event"] == "proposal"])


def streamed(model, location, **options):
    return model.stream(location, max_window_seconds=10, min_score=MIN_SCORE, live=LiveOptions(**options))


def test_a_file_gives_what_infer_gives(model, recording, expected):
    lines = list(streamed(model, recording))
    assert (lines[0]["event"], lines[-1]) == ("start", {"event": "end", "seconds": 40, "source": "1"})
    np.testing.assert_allclose(proposals(lines), expected, atol=1.1e-3)


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(1, 700), st.integers(1, 40), st.floats(5, 25))
def test_any_chunking_gives_the_batch_result_on_time_in_bounded_memory(model, seed, snippets, chunk, max_window):
    pipeline, network = model.pipeline, model.pipeline.network(max_window)
    width = pipeline.manifest.stages["boundary"].inputs[0].shape[1]
    features = (
        np.random.default_rng(seed).normal(size=(snippets // 7 + 1, width)).repeat(7, 0)[:snippets].astype(np.float32)
    )
    proposer, found = LiveProposer(pipeline, network, pipeline.labeller.choose(None), EventRule(MIN_SCORE)), []
    for at in range(0, snippets, chunk):
        found += (final := proposer.add({"feature": features[at : at + chunk]}))
        assert all(at / 5 - (each.start_seconds + each.end_seconds) / 2 <= proposer.delay_seconds for each in final)
        assert len(proposer._streams["feature"]) <= 5 * 5.2 * max_window + chunk + 5
    proposer.run_to_the_end(snippets / 5)
    found += proposer.finish(snippets / 5)
    best = propose(pipeline.boundary, features, Timeline(snippets, 5, snippets / 5), network, Quota(1, MIN_SCORE))[0]
    rows = np.c_[best.segments, best.scores]
    rows = rows[mark_events(((*row, None) for row in rows), EventRule(MIN_SCORE))]
    np.testing.assert_allclose(proposal_rows(found), in_time_order(rows), atol=1.1e-3)


def test_a_pipe_gives_proposals_before_it_ends(repository, recording, expected):
    arguments = command(
        "abn-client", "stream", "-", "--repository", repository, "--max-window", 10, "--min-score", MIN_SCORE
    )
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(recording.read_bytes())
        process.stdin.flush()
        lines = [next(each for each in map(json.loads, process.stdout) if each["event"] == "proposal")]
        process.stdin.close()
        lines += map(json.loads, process.stdout)
    assert process.returncode == 0
    np.testing.assert_allclose(proposals(lines), expected, atol=1.1e-3)


def test_a_growing_file_is_followed(model, recording, expected, tmp_path):
    content, path = recording.read_bytes(), tmp_path / "growing.ts"
    path.write_bytes(content[: len(content) * 3 // 4])
    lines = []
    for line in streamed(model, path, follow_seconds=2):
        if len(lines) == 1:
            with path.open("ab") as file:
                file.write(content[file.tell() :])
        lines.append(line)
    np.testing.assert_allclose(proposals(lines), expected, atol=1.1e-3)


@contextmanager
def camera(contents, has_length=False):
    """Serves one of `contents` to each connection, and then errors."""
    waiting = list(contents)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if waiting else 503)
            if has_length and waiting:
                self.send_header("Content-Length", len(waiting[0]))
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(waiting.pop(0) if waiting else b"")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://user:hunter2@127.0.0.1:{server.server_port}/live.ts?key=hunter2"
        server.shutdown()


def test_a_file_on_the_web_is_read_once_and_whole(model, recording, expected):
    with camera([recording.read_bytes()] * 2, has_length=True) as url:
        np.testing.assert_allclose(proposals(list(streamed(model, url, max_lag_seconds=1))), expected, atol=1.1e-3)


def test_a_camera_is_reconnected_and_its_password_stays_secret(repository, recording, expected):
    with camera([recording.read_bytes()] * 2) as url:
        options = ("--max-window", 10, "--min-score", MIN_SCORE, "--reconnect", 1, "--max-lag", 200)
        done = run("abn-client", "stream", url, "--repository", repository, *options, status=1)
    lines = list(map(json.loads, done.stdout.splitlines()))
    (gap,) = (line for line in lines if line["event"] == "gap")
    assert (gap["segment"][0], gap["cause"]) == (40, "the connection was lost")
    after = proposals(lines[lines.index(gap) :]) - [gap["segment"][1], gap["segment"][1], 0]
    np.testing.assert_allclose(after, expected, atol=3e-3)
    assert "has been gone" in done.stderr
    assert "hunter2" not in done.stderr + done.stdout


@contextmanager
def rtsp_camera(recording, folder):
    """A real RTSP server that asks for a password, and plays `recording` once from when a viewer joins."""
    address = f"127.0.0.1:{Ports.free().http}"
    user = {"user": "user", "pass": "hunter2", "permissions": [{"action": "publish"}, {"action": "read"}]}
    settings = {"rtspAddress": address, "rtspTransports": ["tcp"], "authInternalUsers": [user], "paths": {"live": {}}}
    settings |= dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False) | {"readTimeout": "60s", "writeQueueSize": 8192}
    (folder / "mediamtx.yml").write_text(json.dumps(settings))
    url = f"rtsp://user:hunter2@{address}/live"

    def play():
        with output:
            next(line for line in server.stdout if "is reading from" in line)
            for packet in source.demux(video=0):
                if packet.size:
                    packet.stream = track
                    output.mux(packet)
                    time.sleep(0.005)
            time.sleep(1)  # the server drops what is still queued when its source leaves

    with subprocess.Popen(["mediamtx"], cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stdout if "listener opened" in line)
            with av.open(recording) as source:
                output = av.open(url, "w", format="rtsp", options={"rtsp_transport": "tcp"})
                track = output.add_stream_from_template(source.streams.video[0])
                output.start_encoding()
                threading.Thread(target=play, daemon=True).start()
                yield url
        finally:
            server.terminate()


@pytest.mark.skipif(not shutil.which("mediamtx"), reason="needs MediaMTX on PATH")
def test_an_rtsp_camera_shows_each_action(model, recording, tmp_path):
    lines = []
    with rtsp_camera(recording, tmp_path) as url, pytest.raises(AbnError, match="has been gone"):
        lines.extend(streamed(model, url, reconnect_seconds=1, max_lag_seconds=200))
    found = proposals(lines)
    best = in_time_order(found[np.argsort(-found[:, 2])[: len(CLIP_ACTIONS)], :2])
    np.testing.assert_allclose(best, CLIP_ACTIONS, atol=0.7)  # RTSP's clock starts a few frames into the stream


def test_falling_behind_reports_exactly_what_was_missed(model, recording):
    lines = []
    for line in streamed(model, recording, is_live=True, max_lag_seconds=8):
        lines.append(line)
        time.sleep(0.5 * (line["event"] == "start"))
    gaps = np.array([line["segment"] for line in lines if line["event"] == "gap"])
    assert {line["cause"] for line in lines if line["event"] == "gap"} == {"the model fell behind"}
    assert lines[-1] == {"event": "end", "seconds": 40, "source": "1"}
    found = proposals(lines)
    assert not ((found[:, None, 0] < gaps[:, 1] - 1e-3) & (found[:, None, 1] > gaps[:, 0] + 1e-3)).any()
    assert np.abs(found[:, :2] - CLIP_ACTIONS[0]).max(axis=1).min() < 0.5


def test_a_served_playlist_cannot_read_this_disk(model, recording):
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:40\n#EXTINF:40,\nfile://{recording}\n#EXT-X-ENDLIST\n".encode()
    with camera([playlist], has_length=True) as url, pytest.raises(AbnError, match="Cannot open"):
        list(streamed(model, url.replace("live.ts", "live.m3u8")))


@pytest.mark.parametrize("labels", [["run", "jump"], ["a person falls", "sit down"]])
def test_words_give_what_they_give_infer(labels, model, recording):
    options = {"labels": labels, "max_window_seconds": 5}
    options["min_score"] = model.infer(recording, top_k=8, **options).proposals[-1].score * 0.99
    expected = proposal_rows(model.infer(recording, **options).events)
    np.testing.assert_allclose(proposals(list(model.stream(recording, **options))), expected, atol=1.1e-3)
