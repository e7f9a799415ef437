"""Which model to run, and where."""

from dataclasses import dataclass, field
from pathlib import Path

from abn_client.runners.base import Runner
from abn_client.runners.endpoint import ConnectionOptions, Endpoint
from abn_core.config import ExtractorConfig, ModelConfig
from abn_core.errors import UsageError
from abn_core.formats.checkpoint import STARTER, is_checkpoint
from abn_core.formats.repository import Manifest, Repository
from abn_core.parts import ENGINES
from abn_core.presets import extractor_only
from abn_core.presets.profiles import PROFILES


@dataclass(frozen=True)
class ModelSource:
    """Small and picklable, so that workers can open it for themselves."""

    repository: Path | None = None  # or a checkpoint
    urls: tuple[str, ...] = ()
    profile: str = "default"
    runner: str = "auto"
    connection: ConnectionOptions = field(default_factory=ConnectionOptions)
    preset: str | None = None  # only that preset's extractor
    extractor: ExtractorConfig | None = None  # only this one

    def __post_init__(self) -> None:
        if sum(map(bool, (self.repository, self.urls, self.preset))) > 1:
            raise UsageError("Give only one of --repository, --url and --preset.")
        if self.profile not in PROFILES:
            raise UsageError(f"Unknown profile {self.profile!r}. The profiles are {', '.join(PROFILES)}.")
        if self.profile != "default" and (self.urls or (self.repository and not is_checkpoint(self.repository))):
            raise UsageError("A repository's profile is fixed when it is exported. Use `abn-export --profile`.")
        if self.runner not in ("auto", *ENGINES) or (self.urls and self.runner != "auto"):
            raise UsageError(f"--runner is auto or one of {', '.join(ENGINES)}, and does not go with --url.")

    def open_repository(self) -> Repository:
        if self.repository and not is_checkpoint(self.repository):
            return Repository.open(self.repository)
        from abn_export.cache import cached_repository

        if self.preset:
            return cached_repository(extractor_only(self.preset), self.profile)
        if self.extractor:
            return cached_repository(ModelConfig(extractor=self.extractor))
        return cached_repository(self.repository or STARTER, self.profile)

    def manifest(self) -> Manifest:
        if not self.urls:
            return self.open_repository().manifest
        from abn_client.runners.triton import served_manifest

        return served_manifest([Endpoint.parse(url, self.connection) for url in self.urls], self.connection)

    def open_runner(self) -> Runner:
        if self.urls:
            from abn_client.runners.triton import TritonRunner

            return TritonRunner(self.urls, self.connection)
        from abn_client.runners.embedded import EmbeddedRunner

        return EmbeddedRunner(self.open_repository(), self.runner)
