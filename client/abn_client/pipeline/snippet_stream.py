"""Sends a video's snippets through a runner in batches, while the next ones are being decoded."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from abn_client.runners.base import Runner
from abn_client.video.snippets import Group
from abn_core.stages import Arrays

_STILL_BLOCK_PIXELS = 8
_MAX_GROUPS_PER_ANSWER = 64  # bounds the wait for results while nothing moves


@dataclass
class _Batch:
    groups: list[Group] = field(default_factory=list)
    # For each group of the video: the item that answers it (-1 is the last batch's last), and its real snippets.
    uses: list[tuple[int, int]] = field(default_factory=list)


def _is_unchanged(group: Group, reference: Group, threshold: float) -> bool:
    if threshold == 0:
        return all(np.array_equal(array, reference.inputs[name]) for name, array in group.inputs.items())
    if "motion_frames" in group.inputs:
        now, then = (each.inputs["motion_frames"] for each in (group, reference))
        block = _STILL_BLOCK_PIXELS // 2
    else:
        now, then = (each.inputs["frames"][..., 1] for each in (group, reference))
        block = _STILL_BLOCK_PIXELS
    side = now.shape[-1] // block
    change = (now.astype(np.int16) - then)[..., : side * block, : side * block].reshape(-1, side, block, side, block)
    return all(np.abs(picture.sum(axis=1).sum(axis=2)).max() <= threshold * block**2 for picture in change)


def _batches(
    groups: Iterable[Group], size: int, still_threshold: float, is_waiting: Callable[[], bool]
) -> Iterator[_Batch]:
    batch, reference = _Batch(), None
    for group in groups:
        if reference is None or not _is_unchanged(group, reference, still_threshold):
            reference = group
            batch.groups.append(group)
        batch.uses.append((len(batch.groups) - 1, group.snippets))
        if len(batch.groups) == size or len(batch.uses) >= min(_MAX_GROUPS_PER_ANSWER, 4 * size) or is_waiting():
            yield batch
            batch = _Batch()
    if batch.uses:
        yield batch


def stream_snippets(
    runner: Runner, groups: Iterable[Group], outputs: Sequence[str], is_waiting: Callable[[], bool] = lambda: False
) -> Generator[Arrays, None, None]:
    """Yields `outputs` for runs of snippets, in order, with a bounded number of batches in flight.

    While a live source `is_waiting` for footage, nothing is held back for the sake of a full batch.
    """
    manifest = runner.manifest
    assert manifest.config.extractor
    group_snippets = manifest.config.extractor.group_snippets
    batches = _batches(groups, runner.batch_groups, manifest.still_threshold, is_waiting)
    in_flight: deque[tuple[Future[Arrays] | None, list[tuple[int, int]]]] = deque()
    last_item: Arrays = {}

    def is_ready(future: Future[Arrays] | None) -> bool:
        return future is None or future.done()

    def collect() -> Arrays:
        nonlocal last_item
        future, uses = in_flight.popleft()
        answer = future.result() if future else {}
        # What the backbone gives once a group holds for each of its snippets.
        answer = {name: array.repeat(group_snippets // array.shape[1], axis=1) for name, array in answer.items()}
        items = [last_item if index < 0 else {name: answer[name][index] for name in outputs} for index, _ in uses]
        last_item = items[-1]
        return {
            name: np.concatenate([item[name][:count] for item, (_, count) in zip(items, uses, strict=True)])
            for name in outputs
        }

    try:
        while True:
            with runner.timings.measure("decoding"):
                batch = next(batches, None)
            if batch is None:
                break
            names = batch.groups[0].inputs if batch.groups else ()
            inputs = {name: np.stack([group.inputs[name] for group in batch.groups]) for name in names}
            in_flight.append((runner.submit("snippets", inputs, outputs) if inputs else None, batch.uses))
            while in_flight and (len(in_flight) > runner.workers or is_ready(in_flight[0][0]) or is_waiting()):
                yield collect()
        while in_flight:
            yield collect()
    finally:
        for future, _ in in_flight:
            if future:
                future.cancel()
