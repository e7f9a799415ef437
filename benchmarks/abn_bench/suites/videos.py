"""Suites for whole videos in this process: against the baselines, by resolution, and by length."""

import itertools
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from abn_bench.footage import decode_everything, looped, reencoded
from abn_bench.report.measurements import Figure, Measurement, Suite, at_most
from abn_bench.timing import REAL_TIME, Subject, alternating, percent_slower, run_client, seconds_of
from abn_client.model import Model
from abn_core.presets import extractor_only

_BASELINE_SNIPPETS = 2
_CLIPS, _CLIP_SECONDS = 100, 4


def _timed_videos(models: dict[str, Model], video: Path, seconds: float, repeats: int) -> dict[str, Measurement]:
    for model in models.values():
        model.infer(video)
        model.pipeline.runner.timings.seconds.clear()
    times = alternating({name: partial(model.infer, video) for name, model in models.items()}, repeats, warm_up=False)
    splits = {
        name: {key: value / repeats for key, value in each.pipeline.runner.timings.seconds.items()}
        for name, each in models.items()
    }
    return {
        name: Measurement.of(name, each, seconds, REAL_TIME, split_seconds=splits[name]) for name, each in times.items()
    }


def video(subject: Subject) -> Suite:
    from abn_bench.baselines import eager
    from abn_bench.suites.networks import dense_proposals, seeded_dense_network

    root, extractor = subject.repository.root, extractor_only("detr").extractor
    with ExitStack() as stack:
        models = {
            "default": stack.enter_context(Model(root)),
            "ONNX Runtime": stack.enter_context(Model(root, runner="onnx")),
            "eager PyTorch": stack.enter_context(Model(root, runner="torch")),
        }
        if not subject.repository_path:
            models["fast"] = stack.enter_context(Model(profile="fast"))
        found = _timed_videos(models, subject.video, subject.video_seconds, subject.repeats)
    ours = found["default"]
    engines = sum(seconds for name, seconds in ours.split_seconds.items() if name in subject.repository.manifest.stages)
    in_engines = 1e5 * engines / models["default"].pipeline.runner.workers / ours.p50_ms
    figures = [
        Figure(
            name="Exported pipeline, times the same in eager PyTorch",
            value=ours.throughput / found["eager PyTorch"].throughput,
        ),
        Figure(name="Share of the workers' wall time inside the engines, %", value=in_engines),
    ]
    source, work = (
        reencoded(subject.video, subject.scratch / "baseline.mp4", 360),
        _BASELINE_SNIPPETS * eager.SNIPPET_SECONDS,
    )
    if not subject.repository_path:
        assert extractor
        usual, papers = (
            eager.publishers_settings(extractor, source, _BASELINE_SNIPPETS),
            eager.papers_recipe(source, _BASELINE_SNIPPETS),
        )
        times = alternating({"publishers' settings": usual, "papers' recipe": papers}, min(2, subject.repeats))
        window_seconds = seconds_of(partial(dense_proposals, *seeded_dense_network()))
        times["papers' recipe"] = [each + window_seconds * _BASELINE_SNIPPETS / 100 for each in times["papers' recipe"]]
        found |= {name: Measurement.of(name, each, work, REAL_TIME) for name, each in times.items()}
        for name in times:
            figures.append(
                Figure(name=f"Video to proposals, times the {name}", value=ours.throughput / found[name].throughput)
            )
    return Suite(
        method=f"Python API with the model loaded, on {subject.video.name} ({subject.video_seconds:.0f} s). "
        "Publishers' settings: X-CLIP and DETR in eager PyTorch, 8 frames and 800 px, one snippet "
        "every 16 frames at 30 fps. Papers' recipe: seeded Faster R-CNN at 800 px, SlowOnly R50 twice, and one "
        "dense window with looped Soft-NMS in 100 snippets. "
        f"Both are timed on {_BASELINE_SNIPPETS} snippets of the same footage at 360p.",
        measurements=list(found.values()),
        figures=figures,
    )


def resolution(subject: Subject) -> Suite:
    seconds = min(subject.video_seconds, 10)
    sizes = {"360p H.264": (360, "libx264"), "1080p H.264": (1080, "libx264"), "4K HEVC": (2160, "libx265")}
    paths = {
        name: reencoded(subject.video, subject.scratch / f"{lines}.mp4", lines, codec, seconds)
        for name, (lines, codec) in sizes.items()
    }
    with Model(subject.repository.root) as model:
        works = {name: partial(model.infer, path) for name, path in paths.items()}
        bare = {
            f"{name}, bare decoding": partial(decode_everything, paths[name]) for name in ("1080p H.264", "4K HEVC")
        }
        times = alternating({**works, **bare}, subject.repeats)
    median = {name: float(np.median(each)) for name, each in times.items()}
    return Suite(
        method=f"The first {seconds:.0f} s of {subject.video.name}, encoded at each size at 30 fps with B-frames.",
        measurements=[Measurement.of(name, each, seconds, REAL_TIME) for name, each in times.items()],
        figures=[
            at_most(
                f"{name}, times 360p plus bare decoding",
                median[name] / (median["360p H.264"] + median[f"{name}, bare decoding"]),
                1.1,
            )
            for name in ("1080p H.264", "4K HEVC")
        ],
    )


def _repository_option(subject: Subject) -> list[object]:
    return ["--repository", subject.repository_path] if subject.repository_path else []


def _command_line(subject: Subject, name: str, arguments: list[object], work: float, repeats: int) -> Measurement:
    source = _repository_option(subject) if arguments[0] == "infer" else []
    seconds, megabytes = zip(*(run_client(*arguments, *source) for _ in range(repeats)), strict=True)
    unit = REAL_TIME if arguments[0] == "infer" else "a second"
    return Measurement.of(name, seconds, work, unit, peak_memory_mb=max(megabytes))


def folder(subject: Subject) -> Suite:
    (clips := subject.scratch / "clips").mkdir()
    clip = reencoded(subject.video, subject.scratch / "clip.mp4", 360, seconds=_CLIP_SECONDS)
    for index in range(_CLIPS):
        shutil.copyfile(clip, clips / f"{index:03}.mp4")
    whole, outputs = (
        subject.scratch / "whole.mp4",
        (subject.scratch / f"output{number}" for number in itertools.count()),
    )
    seconds = looped(clip, whole, _CLIPS * min(_CLIP_SECONDS, subject.video_seconds))

    def command(verb: str, path: Path) -> None:
        saved = ["--format", "json"] if verb == "infer" else []
        run_client(verb, path, *saved, "--output", next(outputs), *_repository_option(subject))

    with Model(subject.repository.root) as model:
        ways = {"infer": partial(command, "infer"), "extract": partial(command, "extract")}
        calls: dict[str, Callable[[Path], object]] = {**ways, "Model": lambda path: list(model.infer_many(path))}
        works = {f"{name}, {path.stem}": partial(call, path) for name, call in calls.items() for path in (clips, whole)}
        times = alternating(dict(works), min(3, subject.repeats), warm_up=False)
    ratios = {name: np.median(np.divide(times[f"{name}, clips"], times[f"{name}, whole"])) for name in calls}
    return Suite(
        method=f"{_CLIPS} copies of the first {_CLIP_SECONDS} s of {subject.video.name} at 360p, against the same "
        "joined into one video. The commands save their output, and `Model` is `infer_many` on a loaded model.",
        measurements=[Measurement.of(name, each, seconds, REAL_TIME) for name, each in times.items()],
        figures=[at_most(f"{name}: the folder, times one video", float(ratio), 1.2) for name, ratio in ratios.items()],
    )


def startup(subject: Subject) -> Suite:
    tiny = reencoded(subject.video, subject.scratch / "snippet.mp4", 360, seconds=0.2)
    _command_line(subject, "warm-up", ["infer", tiny], 1, 1)
    usage = _command_line(subject, "--help", ["--help"], 1, subject.repeats)
    first = _command_line(subject, "one snippet", ["infer", tiny], 0.2, subject.repeats)
    whole = _command_line(subject, subject.video.name, ["infer", subject.video], subject.video_seconds, subject.repeats)
    return Suite(
        method="The command line, from process start to exit, with the model already in the cache.",
        measurements=[usage, first, whole],
        figures=[at_most("--help, s", usage.p50_ms / 1000, 0.3), at_most("First snippet, s", first.p50_ms / 1000, 2.5)],
    )


def length(subject: Subject) -> Suite:
    source, path = reencoded(subject.video, subject.scratch / "loop.mp4", 360), subject.scratch / "long.mp4"
    seconds = looped(source, path, 60 * subject.long_minutes)
    long = _command_line(subject, f"{subject.long_minutes:g} minutes", ["infer", path], seconds, 1)
    seconds, name = looped(source, path, 6 * subject.long_minutes), f"{subject.long_minutes / 10:g} minutes"
    with subject.server_urls() as (urls, _):
        sources = (_repository_option(subject), ["--url", urls[0]])
        rounds = [[run_client("infer", path, *each) for each in sources] for _ in range(min(3, subject.repeats))]
    embedded, remote = np.transpose(rounds, (1, 2, 0)).tolist()
    short, served = (
        Measurement.of(label, times, seconds, REAL_TIME, peak_memory_mb=max(megabytes))
        for label, (times, megabytes) in ((name, embedded), (f"{name}, through Triton", remote))
    )
    assert short.peak_memory_mb and long.peak_memory_mb
    return Suite(
        method=f"The command line, on up to 10 s of {subject.video.name} at 360p, repeated. "
        "No work is reused between repeats.",
        measurements=[short, served, long],
        figures=[
            at_most("Through Triton, slower than embedded, %", percent_slower(remote[0], embedded[0]), 7),
            at_most("Time for each second of video, long over short", short.throughput / long.throughput, 1.1),
            Figure(name="Peak memory, long over short", value=long.peak_memory_mb / short.peak_memory_mb),
            at_most("Peak memory of the long video, GB", long.peak_memory_mb / 1000, 1),
        ],
    )
