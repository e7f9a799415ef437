"""Against real Triton processes on loopback."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from abn_client import AbnError, ConnectionOptions, Model
from abn_client.runners.status import server_status
from abn_client.video.reader import open_video
from abn_client.video.snippets import SnippetSampler
from abn_core.engines.sample_inputs import sample_inputs
from abn_core.formats.repository import Repository
from abn_export.triton.server import Ports, serving
from support.helpers import CLIP_ACTIONS, assert_same_proposals, command, once_at, regions, run, wait_for


@pytest.fixture(scope="module")
def expected(model, clip):
    return model.infer(clip, top_k=20)


def call(server, name, inputs):
    with triton.InferenceServerClient(server.url().removeprefix("grpc://")) as client:
        tensors = [
            triton.InferInput(key, each.shape, np_to_triton_dtype(each.dtype)).set_data_from_numpy(each)
            for key, each in inputs.items()
        ]
        return client.infer(name, tensors, client_timeout=20)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
@pytest.mark.parametrize("shares_memory", [True, False])
def test_every_transport_gives_the_embedded_result(protocol, shares_memory, server, model, clip, expected):
    progress, seen = once_at(20, lambda: regions(server))
    with Model(url=server.url(protocol), connection=ConnectionOptions(shared_memory=shares_memory)) as remote:
        assert_same_proposals(remote.infer(clip, top_k=20, progress=progress), expected)
        assert_same_proposals(*(each.infer(clip, top_k=5, labels=["run", "sit down"]) for each in (remote, model)))
    assert bool(seen[0]) == shares_memory
    assert not regions(server)
    assert not any(Path("/dev/shm", name).exists() for name in seen[0])


def test_the_window_ensemble_takes_frames_through_all_four_stages(server, model, clip):
    pipeline = model.pipeline
    with open_video(clip) as video:  # an action begins in these five seconds
        groups = list(itertools.islice(SnippetSampler(pipeline.extractor).groups(video.frames()), 5))
    inputs = {name: np.stack([each.inputs[name] for each in groups]) for name in groups[0].inputs}
    features = pipeline.runner.run("snippets", inputs, ["feature"])["feature"].reshape(1, 25, -1)[:, :24]
    maps, answer = (
        pipeline.boundary({"features": features, "time_scale": np.float32([[0.2, 4.8]])}),
        call(server, "abn_window", inputs),
    )
    for name, values in maps.items():
        np.testing.assert_allclose(answer.as_numpy(name), values, atol=1e-2)
    assert answer.as_numpy("start").argmax() / 5 == pytest.approx(CLIP_ACTIONS[0][0], abs=0.45)


def test_bad_requests_fail_alone_while_good_ones_are_merged(server, model):
    good = sample_inputs(model.pipeline.manifest.stages["boundary"], 1, {})
    features = good["features"]
    bad = [
        good | {"features": each}
        for each in (
            features * np.nan,
            features + np.inf,
            features[:, 1:],
            features.astype(np.float64),
            features.repeat(9, 0),
        )
    ]

    def outcome(request):
        try:
            return call(server, *request).as_numpy("start")
        except InferenceServerException:
            return None

    requests = [
        (name, inputs) for name in ("abn_proposals", "abn_boundary") for each in bad for inputs in (good, each, good)
    ] * 3
    with ThreadPoolExecutor(12) as pool:
        for (_, inputs), answer in zip(requests, pool.map(outcome, requests), strict=True):
            if inputs is good:
                np.testing.assert_allclose(answer, model.pipeline.boundary(good)["start"], atol=1e-5)
            else:
                assert answer is None


def test_clients_at_once_never_get_each_others_answers(server, model, dataset):
    videos = sorted((dataset / "videos").iterdir())[1:]

    def infer(video):
        with Model(url=server.url()) as remote:
            return remote.infer(video, top_k=3)

    with ThreadPoolExecutor(8) as pool:
        for video, result in zip(videos, pool.map(infer, videos), strict=True):
            assert_same_proposals(result, model.infer(video, top_k=3))
    backbone = next(each for each in server_status(server.url()).models if each.name == "abn_backbone")
    assert backbone.batches < backbone.requests


def test_status(server, model):
    for protocol in ("grpc", "http"):
        (status,) = json.loads(run("abn-client", "status", "--url", server.url(protocol), "--format", "json").stdout)
        assert status["fingerprint"] == model.pipeline.manifest.fingerprint
        assert {"abn_snippets", "abn_boundary"} < {each["name"] for each in status["models"]}
    done = run("abn-client", "status", "--url", server.url(), "--url", f"127.0.0.1:{Ports.free().grpc}", status=1)
    assert "queue ms" in done.stdout


@pytest.mark.parametrize("scheme", ["grpc", "http"])
def test_an_unreachable_server_is_one_line(scheme, clip):
    done = run("abn-client", "infer", clip, "--url", f"{scheme}://127.0.0.1:{Ports.free().grpc}", status=1)
    assert done.stderr.count("\n") == 1
    assert "refused the connection. Start one with `abn-serve`" in done.stderr


def kill(server):
    os.killpg(server.process.pid, signal.SIGKILL)
    server.process.wait()


def test_killing_one_of_two_servers_changes_nothing(repository, server, clip, expected):
    with serving(Repository.open(repository)) as doomed, Model(url=[doomed.url(), server.url("http")]) as remote:
        progress, served = once_at(12, lambda: (server_status(doomed.url()), kill(doomed))[0])
        assert_same_proposals(remote.infer(clip, top_k=20, progress=progress), expected)
    assert next(each for each in served[0].models if each.name == "abn_snippets").requests > 0


@pytest.mark.parametrize("has_new_weights", [False, True])
def test_a_restart_midway_gives_one_models_undisturbed_result(has_new_weights, repository, other_repository, clip):
    after = other_repository if has_new_weights else repository
    with ExitStack() as stack, ThreadPoolExecutor(1) as starter, Model(after) as embedded:
        first = stack.enter_context(serving(Repository.open(repository)))

        def restart():
            kill(first)
            return starter.submit(stack.enter_context, serving(Repository.open(after), ports=first.ports))

        with Model(url=first.url(), connection=ConnectionOptions(retry_seconds=60)) as remote:
            result = remote.infer(clip, top_k=20, progress=once_at(12, restart)[0])
        assert_same_proposals(result, embedded.infer(clip, top_k=20))
        assert result.fingerprint == embedded.pipeline.manifest.fingerprint


def test_a_replica_with_other_weights_is_never_mixed_in_and_a_hung_one_is_left(
    server, other_repository, clip, expected, caplog
):
    with serving(Repository.open(other_repository)) as other:
        with Model(url=[server.url(), other.url()]) as remote:
            assert_same_proposals(remote.infer(clip, top_k=20), expected)
        assert f"{other.url()} has model" in caplog.text
        impatient = ConnectionOptions(timeout_seconds=1, retry_seconds=0)
        for protocol in ("grpc", "http"):
            with Model(url=other.url(protocol), connection=impatient) as remote:
                with pytest.raises(AbnError, match=r"No server answers.*no answer in time|Deadline"):
                    remote.infer(clip, progress=once_at(12, lambda: other.process.send_signal(signal.SIGSTOP))[0])
                other.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    ("send", "stop"), [(os.kill, signal.SIGINT), (os.kill, signal.SIGKILL), (os.killpg, signal.SIGKILL)]
)
def test_shared_memory_is_released_however_the_client_ends(send, stop, server, clip, tmp_path):
    for index in range(30):
        (tmp_path / f"{index}.mp4").symlink_to(clip)
    with subprocess.Popen(
        command("abn-client", "infer", tmp_path, "--url", server.url()),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        names = wait_for(lambda: regions(server))
        send(process.pid, stop)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == {signal.SIGINT: 130, signal.SIGKILL: -9}[stop]
    if send is os.kill:  # the client's resource tracker lives on, and unlinks them
        wait_for(lambda: not any(Path("/dev/shm", name).exists() for name in names))
    if stop == signal.SIGKILL:
        with Model(url=server.url()) as remote:
            remote.infer(clip)
    assert not regions(server)
    assert not any(Path("/dev/shm", name).exists() for name in names)


def test_with_no_server_left_finished_videos_are_kept(repository, clip, tmp_path):
    from abn_client.jobs.inferring import InferOptions, infer_all
    from abn_client.model_source import ModelSource

    (videos := tmp_path / "videos").mkdir()
    for index in range(20):
        (videos / f"{index:02}.mp4").symlink_to(clip)
    options = InferOptions(output_format="json", output=tmp_path / "out.json")
    with serving(Repository.open(repository)) as only, ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: wait_for(options.output.exists) and kill(only))
        with pytest.raises(AbnError, match="No server answers"):
            infer_all(
                [videos],
                ModelSource(urls=(only.url(),), connection=ConnectionOptions(retry_seconds=0.5)),
                options,
                None,
                False,
            )
    assert 1 <= len(json.loads(options.output.read_text())["results"]) < 20


def test_the_client_never_imports_torch(repository, server, clip):
    script = f"""
import sys
from abn_client import Model
for model in (Model({str(repository)!r}), Model(url={server.url()!r})):
    with model:
        model.infer({str(clip)!r}, labels=["run"])
print("torch" in sys.modules)"""
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "False\n"
    )


def test_forty_clients_are_refused_promptly_and_all_finish(repository, model, dataset, caplog):
    video, patient = dataset / "videos/video1.mp4", ConnectionOptions(timeout_seconds=60, retry_seconds=0)
    with serving(Repository.open(repository)) as server, ExitStack() as stack, ThreadPoolExecutor(40) as pool:
        clients = [stack.enter_context(Model(url=server.url(), connection=patient)) for _ in range(40)]
        # Slow stages, as real ones are: held up in pulses that are too short for Triton to give them up.
        every_stub = server.stubs(model.pipeline.manifest.fingerprint)
        stubs = [each for each in every_stub if re.search("abn_(backbone|detector)", " ".join(each.cmdline()))]
        running = [pool.submit(client.infer, video, top_k=3) for client in clients]
        deadline = time.monotonic() + 30
        while "is overloaded" not in caplog.text and time.monotonic() < deadline:
            for pause_seconds, act in ((0.3, psutil.Process.suspend), (0.003, psutil.Process.resume)):
                list(map(act, stubs))
                time.sleep(pause_seconds)
        for future in running:
            assert_same_proposals(future.result(), model.infer(video, top_k=3))
    assert "is overloaded" in caplog.text
    assert "no answer in time" not in caplog.text
