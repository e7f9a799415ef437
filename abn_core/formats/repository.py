"""A model repository on disk: Triton's layout, with a manifest that is itself a served model."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from abn_core.config import ModelConfig
from abn_core.errors import ModelError
from abn_core.formats.checkpoint import Split
from abn_core.limits import MAX_SETTINGS_FILE_BYTES
from abn_core.stages import SNIPPET_STAGES, StageSpec
from abn_core.support.atomic import settled, write_text
from abn_core.support.settings import FORMAT_VERSION, Settings, added
from abn_core.support.text_files import read_json

Precision = Literal["fp32", "fp16", "int8"]  # only stored repositories have int8

# What a client calls, and the stages that each call passes through.
ROUTES = {"snippets": SNIPPET_STAGES, "proposals": ("boundary",), "text": ("text",)}
ASSET_FILES = {"manifest": "manifest.json", "tokenizer": "tokenizer.json", "label_embeddings": "label_embeddings.npy"}
MODEL_NAMES = (*SNIPPET_STAGES, "boundary", *ROUTES, "snippets_gate", "proposals_gate", "join", "window", "manifest")
ACTIVE_FILE = "active.json"  # beside the manifest's versions; it names the one to use, if that is not the newest

_CPU_BATCH_PASSES = 5


def served_name(name: str, fingerprint: str = "") -> str:
    """`abn-serve` loads each model under names with its fingerprint. The plain ones lead to the active model."""
    return f"abn_{name}_{fingerprint}" if fingerprint else f"abn_{name}"


class Manifest(Settings):
    format_version: int = FORMAT_VERSION
    fingerprint: str  # sixteen hex digits over the weights and every setting that changes a result
    extractor_fingerprint: str  # the same for the frozen part alone, which is all that stored features depend on
    config: ModelConfig
    stages: dict[str, StageSpec]
    precision: Precision = "fp32"
    tensorrt: bool = False
    still_threshold: float = 0.0  # grey levels; a group that changed by no more reuses the last one's answer
    default_labels: tuple[str, ...] = ()  # name the segments of a model without classes, and measure other words
    judges_words: bool = added(False)  # a word that fits badly is refused; else the nearest one is always taken
    graph_bytes: dict[str, int] = {}
    split: Split | None = added(None)

    @property
    def cpu_batch_groups(self) -> int:
        """Enough passes of the backbone to repay reading its weights. More would leave a worker idle at the end."""
        backbone = self.stages["backbone"]
        return min(backbone.max_batch, math.ceil(_CPU_BATCH_PASSES / backbone.inputs[0].shape[0]))

    def route(self, name: str) -> list[StageSpec]:
        return [spec for stage, spec in self.stages.items() if stage in ROUTES[name]]


@dataclass(frozen=True)
class Repository:
    root: Path
    version: int
    manifest: Manifest

    @staticmethod
    def versions(root: Path) -> list[int]:
        found = (root / served_name("manifest")).glob(f"*/{ASSET_FILES['manifest']}")
        return sorted(int(path.parent.name) for path in found if path.parent.name.isdecimal())

    @classmethod
    def open(cls, root: Path, version: int | None = None, is_checked: bool = True) -> Self:
        """Opens the active version unless one is named."""
        root = settled(root)
        versions = cls.versions(root)
        if not versions:
            raise ModelError(
                f"{root} holds no exported model. Make one with `abn-export --checkpoint MODEL --output DIR`."
            )
        if version is None and (choice := root / served_name("manifest") / ACTIVE_FILE).exists():
            version = read_json(choice, MAX_SETTINGS_FILE_BYTES)
        if version is not None and version not in versions:
            raise ModelError(f"{root} has no version {version}. It holds {', '.join(map(str, versions))}.")
        version = version or versions[-1]
        path = root / served_name("manifest") / str(version) / ASSET_FILES["manifest"]
        repository = cls(root, version, Manifest.parse(read_json(path, MAX_SETTINGS_FILE_BYTES), path))
        for stage, size in repository.manifest.graph_bytes.items() if is_checked else ():
            graph = repository.graph(stage)
            if not graph.is_file() or graph.stat().st_size != size:
                raise ModelError(f"{graph} is missing or cut short. Export the repository again.")
        return repository

    def activate(self) -> None:
        """Until the next export."""
        write_text(self.root / served_name("manifest") / ACTIVE_FILE, f"{self.version}\n")

    def folder(self, name: str) -> Path:
        return self.root / served_name(name) / str(self.version)

    def graph(self, stage: str) -> Path:
        return self.folder(stage) / "model.onnx"

    def asset(self, name: str) -> Path:
        return self.folder("manifest") / ASSET_FILES[name]

    @property
    def checkpoint(self) -> Path:
        """A copy of the checkpoint, for running in PyTorch and for exporting again."""
        return self.folder("manifest") / "checkpoint"
