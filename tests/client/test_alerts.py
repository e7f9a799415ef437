"""Alerts, several sources and webhooks."""

import http.server
import json
import os
import threading
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from abn_client import AbnError, Proposal
from abn_client.jobs.webhook import Webhook
from abn_client.pipeline.alerts import Alerts
from support.helpers import CLIP_ACTIONS, run

OPTIONS = {"min_score": 0.1, "max_window_seconds": 10}
SEGMENTS = st.builds(
    lambda start, length, label: Proposal(start, start + length, 0.9, label),
    st.integers(0, 30),
    st.integers(1, 6),
    st.sampled_from("ab"),
)


def of_kind(lines, *kinds):
    return [line for line in lines if line["event"] in kinds]


@given(st.lists(st.tuples(st.booleans(), SEGMENTS)))
def test_every_alert_ends_once_and_no_proposal_comes_without_one(steps):
    alerts, lines = Alerts(), []
    for seconds, (is_final, event) in enumerate(steps):
        lines += alerts.settled([event], seconds, 40) if is_final else alerts.sighted([event], 40)
    lines += alerts.settled([], float("inf"), 40)
    for number in {line["id"] for line in lines}:
        alert, ending = (line for line in lines if line["id"] == number)
        assert (alert["event"], alert["label"]) == ("alert", ending["label"])
        assert ending["event"] in ("proposal", "retraction")


def test_each_action_is_alerted_on_footage_from_just_after_it(model, clip):
    lines = list(model.stream(clip, **OPTIONS))
    alerts = {line["id"]: line for line in of_kind(lines, "alert")}
    for start, end in CLIP_ACTIONS:
        final = next(
            each for each in of_kind(lines, "proposal") if each["segment"] == pytest.approx([start, end], abs=0.6)
        )
        assert start < alerts[final["id"]]["seconds"] <= end + 2
    assert sorted(line["id"] for line in of_kind(lines, "proposal", "retraction")) == sorted(alerts)


def test_a_stalled_or_missing_source_holds_up_no_other(model, clip, tmp_path):
    os.mkfifo(silent := tmp_path / "silent")
    lines, names = [], ["silent", "missing", "door", "hall"]
    with pytest.raises(AbnError, match="2 of 4 sources failed"):
        for line in model.stream([silent, tmp_path / "missing.mp4", clip, clip], names=names, **OPTIONS):
            lines.append(line)
            if line["event"] == "end" and len(of_kind(lines, "end")) == 2:
                silent.write_bytes(b"")
    alone = [(line["event"], line.get("segment")) for line in model.stream(clip, **OPTIONS)]
    for name in ("door", "hall"):
        assert [(line["event"], line.get("segment")) for line in lines if line["source"] == name] == alone
    assert [line["source"] for line in of_kind(lines, "error")] == ["missing", "silent"]


@contextmanager
def receiver(statuses=(), may_answer=None):
    waiting, posts = list(statuses), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            if may_answer:
                may_answer.wait()
            posts.append(
                (self.headers["Idempotency-Key"], json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            )
            self.send_response(waiting.pop(0) if waiting else 204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/hooks/hunter2", posts
        server.shutdown()


def test_the_webhook_gets_every_alert_through_failures_and_its_url_stays_secret(repository, clip):
    with receiver([503, 500, 204, 404]) as (url, posts):
        done = run("abn-client", "stream", clip, "--repository", repository, "--min-score", 0.1, "--webhook", url)
    assert list(dict(posts).values()) == of_kind(map(json.loads, done.stdout.splitlines()), "alert")
    assert len(posts) == len(dict(posts)) + 2
    assert "status 404" in done.stderr
    assert "hunter2" not in done.stderr


def test_a_receiver_that_hangs_holds_up_no_caller():
    with receiver(may_answer=(may_answer := threading.Event())) as (url, posts), Webhook(url) as webhook:
        for number in range(20):
            webhook.post({"id": number})
        assert not posts
        may_answer.set()
    assert [line["id"] for _, line in posts] == list(range(20))


@pytest.mark.parametrize(
    "arguments", [["--webhook", "ftp://127.0.0.1/a"], ["--webhook", "http://"], ["--name", "a", "--name", "b"]]
)
def test_wrong_calls_are_refused(arguments, repository, clip):
    assert arguments[0] in run("abn-client", "stream", clip, "--repository", repository, *arguments, status=2).stderr
