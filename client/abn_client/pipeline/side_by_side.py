"""Works on several videos at once, so that one is decoded or ranked while another is in the engines."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from abn_core.support.hardware import usable_cores

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

_MAX_VIDEOS = 16
_AHEAD = 4  # finished videos that may wait behind a long one, for each that is in progress


def videos_at_once() -> int:
    return min(usable_cores() + 1, _MAX_VIDEOS)


def side_by_side(work: Callable[[Item], Outcome], items: Iterable[Item]) -> Iterator[tuple[Item, Outcome]]:
    """In the order of `items`. Its threads are daemons, as Ctrl-C must not wait for the end of a long video."""
    count = videos_at_once()
    turns, started = threading.Semaphore(count), deque[tuple[Item, "Future[Outcome]"]]()

    def run(item: Item, future: "Future[Outcome]") -> None:
        try:
            future.set_result(work(item))
        except BaseException as error:
            future.set_exception(error)
        finally:
            turns.release()

    for item in items:
        turns.acquire()
        while started and (started[0][1].done() or len(started) >= _AHEAD * count):
            finished, future = started.popleft()
            yield finished, future.result()
        started.append((item, Future()))
        threading.Thread(target=run, args=started[-1], daemon=True).start()
    for item, future in started:
        yield item, future.result()
