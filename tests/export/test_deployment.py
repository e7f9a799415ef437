import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
import yaml

from abn_client.runners.status import server_status
from abn_core.formats.repository import Repository
from abn_export.triton.server import Ports
from support.helpers import COMMANDS, ROOT, run

FILES = ROOT / "model_repository"


def test_compose_accepts_the_file_and_publishes_only_on_loopback():
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    if not shutil.which(compose[0]) or subprocess.run([*compose, "version"], capture_output=True).returncode:
        pytest.skip("needs Docker Compose")
    done = subprocess.run(
        [*compose, "-f", FILES / "compose.yaml", "--profile", "api", "config", "--format", "json"],
        capture_output=True,
        check=True,
    )
    services = json.loads(done.stdout)["services"]
    assert [port["host_ip"] for each in services.values() for port in each["ports"]] == ["127.0.0.1"] * 4
    assert "--no-auth" not in services["api"]["entrypoint"]
    service = services["triton"]
    assert os.path.isfile(os.path.join(service["build"]["context"], service["build"]["dockerfile"]))  # noqa: PTH113, PTH118


def test_kubernetes_manifests_fit_the_schema_and_stay_inside_the_cluster():
    import kubernetes_validate

    documents = list(yaml.safe_load_all((FILES / "kubernetes.yaml").read_text()))
    for document in documents:
        kubernetes_validate.validate(document, "1.34", strict=True)
    assert [each["spec"]["type"] for each in documents if each["kind"] == "Service"] == ["ClusterIP"] * 2
    triton, api = (each["spec"]["template"]["spec"] for each in documents if each["kind"] == "Deployment")
    assert triton["securityContext"]["runAsNonRoot"] and api["securityContext"]["runAsNonRoot"]
    assert triton["containers"][0]["livenessProbe"]["httpGet"]["path"] == "/v2/health/ready"
    assert api["containers"][0]["env"][0]["name"] == "ABN_API_TOKEN"


def test_the_entry_script_serves_a_chosen_version_without_the_packages_that_the_image_lacks(
    repository, other_checkpoint, tmp_path
):
    from abn_export.build.exporter import ExportOptions, export_repository

    export_repository(
        other_checkpoint, shutil.copytree(repository, tmp_path / "models"), ExportOptions(add_version=True)
    )
    for name in ("torch", "transformers", "onnx", "av", "safetensors", "jinja2"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not in the image')")
    environment = os.environ | {
        "ABN_REPOSITORY": str(tmp_path / "models"),
        "ABN_HOST": "127.0.0.1",
        "PYTHONPATH": str(tmp_path),
    }
    environment["PATH"] = f"{COMMANDS}{os.pathsep}{os.environ['PATH']}"
    subprocess.run([sys.executable, "-c", "import abn_export.plans"], env=environment, check=True)
    for version, options in ((2, []), (1, ["--model-version=1"])):
        ports = Ports.free()
        arguments = [
            FILES / "entrypoint.sh",
            *options,
            *(f"--{name}-port={port}" for name, port in vars(ports).items()),
        ]
        with subprocess.Popen(arguments, env=environment, stderr=subprocess.PIPE, text=True) as process:
            next(line for line in process.stderr if line.startswith("Ready"))
            status = server_status(f"127.0.0.1:{ports.grpc}")
            process.terminate()
            process.communicate()
        assert (process.returncode, {each.version for each in status.models}) == (0, {str(version)})
        assert status.fingerprint == Repository.open(tmp_path / "models", version).manifest.fingerprint


def test_the_wheel_holds_every_file_of_the_packages(tmp_path):
    run("pyproject-build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    packages = [ROOT / "abn_core", *ROOT.glob("[ceb]*/abn_*")]
    files = {
        path.relative_to(each.parent).as_posix()
        for each in packages
        for path in each.rglob("*.*")
        if "__pycache__" not in path.parts
    }
    assert "abn_core/data/starter/model.safetensors" in files
    assert files <= set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
