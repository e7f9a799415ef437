"""The folder that Triton polls. Every change to it is one rename, so Triton never sees half of one.

Triton's own versions cannot do this job: an ensemble has one config for all its versions, so cannot hold a video to one
version of its steps, and versions cannot differ in their tensors. So each model is loaded under names with its
fingerprint, and the plain names are ensembles that lead to the active one.
"""

import shutil
import tempfile
from pathlib import Path

from abn_core.formats.repository import ROUTES, Manifest, Repository, served_name
from abn_core.stages import SNIPPET_STAGES
from abn_export.triton.configs import MODEL_CONFIG_FILE, alias_config, config_text, read_model_config
from abn_export.triton.layout import lay_out

_PUBLIC_NAMES = (*SNIPPET_STAGES, "boundary", *ROUTES, "window", "manifest")


class ServedFolder:
    def __init__(self, home: Path, backends: Path) -> None:
        self._home, self._backends = home, backends
        self.path = home / "models"
        self.path.mkdir()

    def names(self, fingerprint: str) -> list[str]:
        return sorted(path.name for path in self.path.glob(served_name("*", fingerprint)))

    def add(self, repository: Repository) -> str:
        """Returns a sentence that says how its stages run."""
        with tempfile.TemporaryDirectory(dir=self._home) as scratch:
            situation = lay_out(repository, self._backends, Path(scratch))
            for model in list(Path(scratch).iterdir()):
                model.rename(self.path / model.name)
        return situation

    def _remove(self, name: str) -> None:
        shutil.rmtree((self.path / name).rename(self._home / name))

    def remove(self, fingerprint: str) -> None:
        for name in self.names(fingerprint):
            self._remove(name)

    def activate(self, manifest: Manifest) -> None:
        """The manifest goes last, as clients learn of the change from it."""
        for name in _PUBLIC_NAMES:
            alias, target = self.path / served_name(name), self.path / served_name(name, manifest.fingerprint)
            if not target.exists():
                if alias.exists():
                    self._remove(alias.name)
                continue
            scratch = self._home / alias.name
            (scratch / "1").mkdir(parents=True)
            config = alias_config(name, read_model_config(target / MODEL_CONFIG_FILE))
            (scratch / MODEL_CONFIG_FILE).write_text(config_text(config), encoding="utf-8")
            if alias.exists():
                (scratch / MODEL_CONFIG_FILE).replace(alias / MODEL_CONFIG_FILE)
                shutil.rmtree(scratch)
            else:
                scratch.rename(alias)
