"""Starting and stopping a real Triton."""

import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from abn_client import AbnError, ConnectionOptions, Model
from abn_core.repository import Repository
from abn_export.server import Ports, serving
from conftest import command, run, wait_for


@contextmanager
def abn_serve(repository, ports):
    arguments = [each for name, port in vars(ports).items() for each in (f"--{name}-port", port)]
    with subprocess.Popen(command("abn-serve", repository, *arguments), stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()  # or a failed assertion would wait for it for ever


def abort_while_loading(process):
    def loading():
        children = psutil.Process(process.pid).children()
        return [each for each in children if each.name() == "tritonserver" and each.children()]

    (triton,) = wait_for(loading)
    triton.rlimit(psutil.RLIMIT_CORE, (0, 0))
    triton.send_signal(signal.SIGABRT)
    return next(line for line in process.stderr if "died while loading" in line)


def test_a_crash_while_loading_is_tried_again(repository, clip):
    with abn_serve(repository, ports := Ports.free()) as process:
        assert "(Aborted), so it starts again" in abort_while_loading(process)
        next(line for line in process.stderr if line.startswith("Ready"))
        with Model(url=f"127.0.0.1:{ports.grpc}") as remote:
            assert remote.infer(clip).proposals


def test_three_crashes_end_the_start(repository):
    with abn_serve(repository, Ports.free()) as process:
        assert "3 times" in [abort_while_loading(process) for _ in range(3)][-1]
        assert process.wait(30) == 1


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
