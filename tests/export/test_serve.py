"""Starting and stopping a real Triton."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from abn_client import AbnError, ConnectionOptions, Model
from abn_client.runners.status import server_status
from abn_core.formats.repository import Repository
from abn_export.triton.configs import read_model_config
from abn_export.triton.layout import lay_out
from abn_export.triton.server import Ports, serving
from support.helpers import abn_serve, assert_same_proposals, once_at, run, wait_for


def triton_under(process_id, port):
    """Waits until it has begun to load models."""

    def loading():
        children = psutil.Process(process_id).children()
        return [each for each in children if f"--grpc-port={port}" in each.cmdline() and each.children()]

    (triton,) = wait_for(loading)
    triton.rlimit(psutil.RLIMIT_CORE, (0, 0))
    return triton


def abort_while_loading(process, ports):
    triton_under(process.pid, ports.grpc).send_signal(signal.SIGABRT)
    return next(line for line in process.stderr if "died while loading" in line)


def test_a_crash_while_loading_is_tried_again(repository, clip):
    with abn_serve(repository, ports := Ports.free()) as process:
        assert "(Aborted), so it starts again" in abort_while_loading(process, ports)
        next(line for line in process.stderr if line.startswith("Ready"))
        with Model(url=f"127.0.0.1:{ports.grpc}") as remote:
            assert remote.infer(clip).proposals


def test_three_crashes_end_the_start(repository):
    with abn_serve(repository, ports := Ports.free()) as process:
        assert "last of 3 tries" in [abort_while_loading(process, ports) for _ in range(3)][-1]
        assert process.wait(30) == 1


def test_a_hang_while_loading_is_tried_again(repository, caplog, monkeypatch):
    monkeypatch.setattr("abn_export.triton.server._START_SECONDS", (3, 60, 60))
    monkeypatch.setattr("abn_export.triton.server._STOP_SECONDS", 0.1)
    with ThreadPoolExecutor(1) as pool:
        ports = Ports.free()
        pool.submit(lambda: triton_under(os.getpid(), ports.grpc).suspend())
        with serving(Repository.open(repository), ports=ports) as server:
            assert server_status(server.url()).models
    assert "not ready after 3 s, so it starts again" in caplog.text


def test_a_crash_in_mid_video_changes_nothing(repository, model, clip):
    with abn_serve(repository, ports := Ports.free()) as process:
        next(line for line in process.stderr if line.startswith("Ready"))
        triton = triton_under(process.pid, ports.grpc)
        progress, _ = once_at(12, lambda: triton.send_signal(signal.SIGABRT))
        with Model(url=f"127.0.0.1:{ports.grpc}", connection=ConnectionOptions(retry_seconds=60)) as remote:
            assert_same_proposals(remote.infer(clip, top_k=20, progress=progress), model.infer(clip, top_k=20))
        assert not triton.is_running()


def test_a_refused_option_is_not_tried_again(repository, caplog):
    with pytest.raises(AbnError, match="did not start"), serving(Repository.open(repository), arguments=["--no-such"]):
        pass
    assert "starts again" not in caplog.text


def test_abn_serve_listens_on_loopback_and_stops_cleanly_under_an_open_stream(repository, clip):
    with abn_serve(repository, ports := Ports.free()) as process:
        next(line for line in process.stderr if line.startswith("Ready"))
        children = psutil.Process(process.pid).children(recursive=True)

        def listening():
            sockets = [each for child in children for each in child.net_connections() if each.status == "LISTEN"]
            return {(each.laddr.ip.removeprefix("::ffff:"), each.laddr.port) for each in sockets}

        wait_for(lambda: len(listening()) >= 3)  # the metrics port opens just after the server is ready
        assert listening() == {("127.0.0.1", port) for port in vars(ports).values()}
        assert "Change --grpc-port" in run("abn-serve", *process.args[1:], status=1).stderr
        with Model(url=f"127.0.0.1:{ports.grpc}", connection=ConnectionOptions(shared_memory=False)) as remote:
            remote.infer(clip)
            process.terminate()
            assert process.wait(30) == 0
    wait_for(lambda: all(not child.is_running() or child.status() == "zombie" for child in children))


def test_a_models_process_that_dies_is_replaced(repository, model, clip):
    with abn_serve(repository, ports := Ports.free()) as process:
        next(line for line in process.stderr if line.startswith("Ready"))
        stubs = triton_under(process.pid, ports.grpc).children()
        doomed = next(each for each in stubs if "abn_fusion" in " ".join(each.cmdline()))
        progress, _ = once_at(12, doomed.kill)
        with Model(url=f"127.0.0.1:{ports.grpc}", connection=ConnectionOptions(retry_seconds=90)) as remote:
            assert_same_proposals(remote.infer(clip, top_k=20, progress=progress), model.infer(clip, top_k=20))
        assert next(line for line in process.stderr if "starts again" in line).startswith(
            "warning: A model's process died"
        )


def test_the_python_backend_keeps_the_users_instances_and_batching(repository, tmp_path):
    config = shutil.copytree(repository, tmp_path / "models") / "abn_backbone/config.pbtxt"
    batching = config.read_text().replace("dynamic_batching {", "dynamic_batching { preferred_batch_size: [7]")
    config.write_text(batching + "instance_group { count: 3 }")
    lay_out(Repository.open(tmp_path / "models"), tmp_path / "no-backends", tmp_path / "served")
    served = read_model_config(next(tmp_path.glob("served/abn_backbone_*/config.pbtxt")))
    assert (served.backend, served.instance_group[0].count, served.dynamic_batching.preferred_batch_size) == (
        "python",
        3,
        [7],
    )
