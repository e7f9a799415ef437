"""Finds a real Triton: the one on PATH, else the build inside NVIDIA's pytriton wheel."""

import os
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from abn_core.errors import AbnError
from abn_core.support.atomic import replacing_directory
from abn_core.support.cache_folder import cache_directory, is_sealed, seal
from abn_core.support.console import log

PYTRITON = "nvidia-pytriton==0.7.0"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class Triton:
    executable: Path
    environment: dict[str, str]
    is_bundled: bool

    @property
    def backends(self) -> Path:
        return self.executable.parents[1] / "backends"

    def has_option(self, option: str) -> bool:
        usage = subprocess.run([self.executable, "--help"], env=self.environment, capture_output=True, check=False)
        return option.encode() in usage.stdout + usage.stderr


def _install(home: Path) -> None:
    log.info("No tritonserver is on PATH, so %s goes into %s.", PYTRITON, home)
    with replacing_directory(home, lambda _: True) as scratch:
        # Without its dependencies, which would force NumPy 1 on this environment.
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:", "--no-compile"]
        result = subprocess.run([*pip, "--target", str(scratch), PYTRITON], capture_output=True, text=True, check=False)
        server = scratch / "pytriton" / "tritonserver"
        stub = server / "python_backend_stubs" / _PYTHON / "triton_python_backend_stub"
        if result.returncode or not stub.exists():
            cause = (
                result.stderr.strip().rpartition("\n")[2] if result.returncode else f"it has no Python {_PYTHON} build"
            )
            raise AbnError(f"Cannot install {PYTRITON} ({cause}). It needs Linux and pip; or put tritonserver on PATH.")
        shutil.copy(stub, server / "backends" / "python")
        seal(scratch, PYTRITON)


def find_triton() -> Triton:
    if on_path := shutil.which("tritonserver"):
        return Triton(Path(on_path).resolve(), dict(os.environ), is_bundled=False)
    home = cache_directory() / f"triton-python{_PYTHON}"
    with FileLock(f"{home}.lock"):
        if not is_sealed(home, PYTRITON):
            _install(home)
    libraries = [sysconfig.get_config_var("LIBDIR"), home / "nvidia_pytriton.libs", os.environ.get("LD_LIBRARY_PATH")]
    environment = os.environ | {
        # The backend embeds whichever Python is first on PATH.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
        "LD_LIBRARY_PATH": os.pathsep.join(str(each) for each in libraries if each),
    }
    return Triton(home / "pytriton" / "tritonserver" / "bin" / "tritonserver", environment, is_bundled=True)
