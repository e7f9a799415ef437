"""Feature files: those that `abn-client extract` writes, and the forms that other programs use."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors
import safetensors.numpy

from abn_core.config import ExtractorConfig, NetworkConfig, Positive
from abn_core.errors import FeatureError, UsageError, errors_as, first_line
from abn_core.formats.outside_features import (
    ARRAY_SUFFIXES,
    PICKLE_SUFFIXES,
    read_array,
    read_authors_json,
    read_csv,
    rgb_with_flow,
)
from abn_core.formats.video_names import VideoFacts
from abn_core.limits import MAX_DURATION_SECONDS, MAX_FEATURE_FILE_BYTES
from abn_core.proposals.windows import Timeline
from abn_core.stages import STORED_AGENT_SLOTS, Arrays
from abn_core.support.atomic import write_bytes
from abn_core.support.folders import SHORTENED_NAME, visible_files
from abn_core.support.settings import FORMAT_VERSION, Settings, added
from abn_core.support.text_files import check_size

EXTRACTED_SUFFIX = ".safetensors"
FEATURE_SUFFIXES = (EXTRACTED_SUFFIX, *ARRAY_SUFFIXES, *PICKLE_SUFFIXES, ".csv", ".json")
_RGB, _FLOW, _SIDE_FILES = "_rgb", "_flow", ("_fps", "_timestamps_ms")  # as video_features ends its names
HEADER_KEY = "abn-features"
PROPOSALS_KEY = "proposals"  # [n, 3]: start, end and score, from the model that extracted. It is no stream.
FEATURES_KIND = re.compile(rb'.{8}\{"__metadata__":\{"abn-features"', re.DOTALL)
FeatureOrder = Literal["time-first", "width-first"]
# The authors keep one folder a stream. The first name is ours.
STREAM_FOLDERS = {
    "environment": ("environment", "env", "env_features"),
    "agents": ("agents", "agent", "agent_features"),
    "objects": ("objects", "obj", "obj_features"),
}
_WIDE_STREAMS = ("environment", "agents", "embedding")
_MAX_OBJECT_SLOTS = 256


class FeatureHeader(Settings):
    format_version: int = FORMAT_VERSION
    extractor: ExtractorConfig
    duration_seconds: Positive
    source: str = ""  # the video's path
    stamp: str = ""  # of the video file and the extractor; a rerun skips the video while it holds
    damage: str | None = None
    frames_per_second: Positive | None = added(None)


def is_extracted(path: Path) -> bool:
    return path.suffix.lower() == EXTRACTED_SUFFIX


def stored_precision(streams: Arrays) -> Arrays:
    """Copies, with the wide streams in fp16."""
    return {name: array.astype(np.float16 if name in _WIDE_STREAMS else np.float32) for name, array in streams.items()}


def write_features(path: Path, streams: Arrays, header: FeatureHeader) -> None:
    write_bytes(path, safetensors.numpy.save(streams, {HEADER_KEY: header.model_dump_json()}))


def read_header(path: Path) -> FeatureHeader:
    try:
        with safetensors.safe_open(path, "np") as file:
            return FeatureHeader.parse(json.loads((file.metadata() or {})[HEADER_KEY]), path)
    except (safetensors.SafetensorError, OSError, ValueError) as error:
        raise FeatureError(f"{path} is damaged or cut short ({first_line(error)}). Extract it again.") from None
    except KeyError:
        raise FeatureError(f"{path} was not written by `abn-client extract`. Move it out of the way.") from None


def read_tensors(path: Path, names: Iterable[str]) -> Arrays:
    """Those of `names` that an extracted file has. The others are never read."""
    with safetensors.safe_open(path, "np") as file:
        return {name: file.get_tensor(name) for name in set(names).intersection(file.keys())}


@dataclass(frozen=True)
class FeatureSource:
    """Where one video's features lie. Nothing is read until it is asked for."""

    path: Path
    agents_path: Path | None = None
    objects_path: Path | None = None
    order: FeatureOrder | None = None  # of a table's axes, if the user said
    flow_path: Path | None = None  # joined to the right of `path`

    @property
    def header(self) -> FeatureHeader | None:
        return read_header(self.path) if is_extracted(self.path) else None

    @errors_as(FeatureError)
    def read(self) -> Arrays:
        check_size(self.path, MAX_FEATURE_FILE_BYTES)
        streams = self._read_streams()
        environment = streams["environment"]
        if environment.ndim != 2 or not environment.size:
            raise FeatureError(f"{self.path} has shape {list(environment.shape)}. Features must be [snippets, width].")
        for name, array in streams.items():
            if len(array) != len(environment):
                raise FeatureError(f"{self.path} has {len(environment)} snippets but {len(array)} of {name}.")
            if not (finite := np.isfinite(array)).all():
                snippet = int(np.argwhere(~finite)[0, 0])
                raise FeatureError(
                    f"{self.path} has NaN or infinite {name} values at snippet {snippet}. Extract it again."
                )
        return streams

    def timeline(self, snippets: int, duration_seconds: float | None, snippets_per_second: float | None) -> Timeline:
        """Extracted features know their own time. Others span the video, unless their rate is given."""
        if header := self.header:
            return Timeline(snippets, header.extractor.sampling.snippets_per_second, header.duration_seconds)
        duration_seconds = snippets / snippets_per_second if snippets_per_second else duration_seconds
        if duration_seconds is None:
            raise UsageError(f"Nothing says how long the video of {self.path} is. Give --feature-rate, or durations.")
        if duration_seconds > MAX_DURATION_SECONDS:
            raise FeatureError(f"{self.path} would last over {MAX_DURATION_SECONDS // 3600} hours. Check its duration.")
        return Timeline(snippets, snippets / duration_seconds, duration_seconds)

    def _table(self, path: Path) -> np.ndarray:
        table = read_csv(path) if path.suffix.lower() == ".csv" else read_array(path)
        return np.ascontiguousarray(table.T) if self.order == "width-first" else table

    def _read_streams(self) -> Arrays:
        suffix = self.path.suffix.lower()
        if self.header:
            streams = safetensors.numpy.load_file(self.path)
            streams.pop(PROPOSALS_KEY, None)
            return streams
        if suffix != ".json":
            table = self._table(self.path)
            return {
                "environment": rgb_with_flow(table, self._table(self.flow_path), self.path) if self.flow_path else table
            }
        streams = {"environment": read_authors_json(self.path, 1)[0][:, 0]}
        if self.agents_path:
            streams["agents"], streams["agent_scores"] = read_authors_json(self.agents_path, STORED_AGENT_SLOTS)
        if self.objects_path:
            streams["objects"], streams["object_scores"] = read_authors_json(self.objects_path, _MAX_OBJECT_SLOTS)
        return streams


def find_features(folder: Path, order: FeatureOrder | None = None) -> dict[str, FeatureSource]:
    """Every video's features in `folder`, keyed by relative path less the suffix."""
    if not folder.is_dir():
        raise FeatureError(f"{folder} is not a folder. Give the one that `abn-client extract` wrote.")
    stream_folders: dict[str, Any] = {
        stream: next((folder / name for name in names if (folder / name).is_dir()), None)
        for stream, names in STREAM_FOLDERS.items()
    }
    root = stream_folders["environment"] or folder
    paths = visible_files(root)
    # Annotations often lie beside the features, so only the first form present counts.
    suffix = next((each for each in FEATURE_SUFFIXES if any(path.suffix.lower() == each for path in paths)), None)
    if suffix is None:
        raise FeatureError(
            f"{folder} holds no feature files (.safetensors, .npy, .npz, .pt, .csv or .json). Run `abn-client extract`."
        )
    sources = {}
    for relative in (path.relative_to(root) for path in paths if path.suffix.lower() == suffix):
        agents, objects = (stream_folders[name] and stream_folders[name] / relative for name in ("agents", "objects"))
        source, key = FeatureSource(root / relative, agents, objects, order), relative.with_suffix("")
        if SHORTENED_NAME.search(key.name) and (header := source.header):
            key = key.with_name(Path(header.source).stem)
        sources[key.as_posix()] = source
    return sources if suffix == EXTRACTED_SUFFIX else _with_flow_joined(sources)


def _with_flow_joined(sources: dict[str, FeatureSource]) -> dict[str, FeatureSource]:
    sources = {key: each for key, each in sources.items() if not key.endswith(_SIDE_FILES)} or sources
    if not sources or not all(key.endswith((_RGB, _FLOW)) for key in sources):
        return sources
    names, joined = dict.fromkeys(key.rpartition("_")[0] for key in sources), {}
    for name in names:
        rgb, flow = sources.get(name + _RGB), sources.get(name + _FLOW)
        if rgb and flow:
            joined[name] = replace(rgb, flow_path=flow.path)
        elif len(names) == len(sources):  # only one stream was extracted
            joined[name] = rgb or sources[name + _FLOW]
        else:
            raise FeatureError(
                f"{name} has only one of {_RGB} and {_FLOW}, and other videos have both. Extract it again."
            )
    return joined


def video_facts(sources: dict[str, FeatureSource]) -> dict[str, VideoFacts]:
    """Of the videos that `extract` read."""
    headers = {key: source.header for key, source in sources.items()}
    return {key: VideoFacts(each.duration_seconds, each.frames_per_second) for key, each in headers.items() if each}


def _what_features_mean(extractor: ExtractorConfig) -> dict[str, Any]:
    """Not how often each part runs, nor the detector, whose boxes only steer the pooling: profiles change those."""
    parts = extractor.model_dump(
        exclude={"detector": True, "backbone": {"every_snippets"}, "sampling": {"snippets_per_second"}}
    )
    return {f"{part}.{key}": value for part, keys in parts.items() for key, value in (keys or {}).items()}


def check_extractor(found: ExtractorConfig | None, wanted: ExtractorConfig | None, path: Path, other: str) -> None:
    if found is None or wanted is None:
        if found is not wanted:
            raise FeatureError(
                f"{path} and {other} are not both from `abn-client extract`. Use one extractor for both."
            )
        return
    ours, theirs = _what_features_mean(found), _what_features_mean(wanted)
    if key := next((key for key in ours | theirs if ours.get(key) != theirs.get(key)), None):
        raise FeatureError(
            f"{path} is from another extractor than {other} ({key} is {ours.get(key)!r}, not {theirs.get(key)!r}). "
            "Extract again with the same preset."
        )


def network_streams(source: FeatureSource, network: NetworkConfig) -> Arrays:
    """The streams that `network` reads, checked against its widths. Outside ones are padded to fixed slots."""
    streams, shape = source.read(), network.inputs
    if missing := [name for name in network.stream_names if name not in streams]:
        raise FeatureError(
            f"{source.path} has no {missing[0]} stream, which this model reads. Use a preset without it."
        )
    streams = {name: streams[name] for name in network.stream_names}
    widths = {
        "environment": shape.environment,
        "agents": shape.agents,
        "objects": shape.objects,
        "embedding": shape.objects,
    }
    for name in widths.keys() & streams.keys():
        if streams[name].shape[-1] not in (0, widths[name]):
            hint = (
                "If it is [width, snippets], give --feature-order width-first."
                if len(streams[name]) == widths[name]
                else "Use one extractor throughout."
            )
            raise FeatureError(
                f"{source.path} has {streams[name].shape[-1]}-d {name} features, not {widths[name]}-d. {hint}"
            )
    if network.fusion and not source.header:
        for name, slots in (("agent", STORED_AGENT_SLOTS), ("object", network.fusion.top_objects)):
            if (rows := streams.get(f"{name}s")) is not None:
                spare = (0, max(0, slots - rows.shape[1]))
                streams[f"{name}s"] = np.pad(rows[:, :slots], ((0, 0), spare, (0, widths[f"{name}s"] - rows.shape[2])))
                streams[f"{name}_scores"] = np.pad(streams[f"{name}_scores"][:, :slots], ((0, 0), spare))
    return streams
