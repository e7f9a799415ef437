"""One self-contained HTML page: the video, its segments, the boundary curves and the agents."""

import base64
import io
import math
from collections import deque
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader
from PIL import Image

from abn_client.findings import Findings, Proposal
from abn_client.outputs.listing import Listing, clock, in_lanes
from abn_client.video.encoding import Mp4Writer
from abn_client.video.reader import open_video
from abn_core.formats.results import RESULTS_SIGNATURE

_VIDEO_BUDGET_BITS = 8 * 40e6
_STRIP_THUMBNAILS, _THUMBNAIL_PIXELS = 12, 160
_MAX_CURVE_POINTS = 2000
_LOWEST_THRESHOLD, _MAX_NEAR_MISSES = 0.01, 50
_SAME_PERSON_SHARE = 0.35  # of the frame, that any side of a box may move between detections


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _thumbnail(image: np.ndarray) -> str:
    picture, buffer = Image.fromarray(image), io.BytesIO()
    picture.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    picture.save(buffer, "JPEG", quality=75)
    return _data_url("image/jpeg", buffer.getvalue())


def _preview(result: Findings, thumbnail_seconds: list[float]) -> tuple[str, dict[float, str]]:
    """A small copy that every browser plays on our own clock, whatever the original's codec, and the thumbnails."""
    duration, buffer = result.duration_seconds, io.BytesIO()
    bits_per_second = int(min(1e6, _VIDEO_BUDGET_BITS / duration))
    side_pixels, rate = (640, 30) if bits_per_second > 300e3 else (426, 10) if bits_per_second > 60e3 else (256, 3)
    quality = {"crf": "27", "maxrate": str(bits_per_second), "bufsize": str(4 * bits_per_second)}
    waiting, thumbnails = deque(sorted(thumbnail_seconds)), {}

    def is_shown(start_seconds: float, end_seconds: float) -> bool:
        return math.ceil(start_seconds * rate - 0.01) < end_seconds * rate

    with open_video(result.path, result.frames_per_second) as video:
        writer, image = Mp4Writer(buffer, video, (0, duration), quality, side_pixels), None
        for shown in video.frames(is_shown):
            if image is None or shown.is_last or is_shown(shown.start_seconds, shown.end_seconds):
                image = writer.add(shown)
                while waiting and (shown.is_last or waiting[0] < shown.end_seconds):
                    thumbnails[waiting.popleft()] = _thumbnail(image)
        writer.close()
    return _data_url("video/mp4", buffer.getvalue()), thumbnails


def _polylines(result: Findings) -> dict[str, str]:
    """Points in a 1000 x 100 box. A long video keeps each stretch's peak."""
    if result.curves is None:
        return {}
    firsts = np.arange(0, len(result.curves.seconds), -(-len(result.curves.seconds) // _MAX_CURVE_POINTS))
    across = 1000 * result.curves.seconds[firsts] / result.duration_seconds
    return {
        name: " ".join(
            f"{x:.1f},{100 - 100 * y:.0f}" for x, y in zip(across, np.maximum.reduceat(curve, firsts), strict=True)
        )
        for name, curve in (("start", result.curves.start), ("end", result.curves.end))
    }


def followed(boxes: np.ndarray, group_snippets: int) -> np.ndarray:
    """[snippets, slots, 4] boxes that are held for a group, moved steadily from each detection to the next."""
    keys, moved = boxes[::group_snippets], boxes.copy()
    for group, key in enumerate(keys):
        for snippet in range(group * group_snippets, min(len(boxes), (group + 1) * group_snippets)):
            offset = (snippet + 0.5) / group_snippets - group - 0.5  # in groups, from the detection
            other = keys[np.clip(group + int(np.sign(offset)), 0, len(keys) - 1)]
            distances = np.abs(key[:, None] - other).max(axis=2) + (other[:, 2] == 0)  # [slot, other slot]
            is_same_person = (distances.min(axis=1) < _SAME_PERSON_SHARE) & (key[:, 2] > 0)
            moved[snippet] += abs(offset) * (other[distances.argmin(axis=1)] - key) * is_same_person[:, None]
    return moved


def _agents(result: Findings) -> dict[str, Any]:
    """For each snippet, [left, top, right, bottom, attention] of each person, in percent."""
    if (agents := result.agents) is None:
        return {"rate": 1, "snippets": []}
    boxes = followed(agents.boxes, agents.group_snippets)
    rows = np.rint(100 * np.concatenate([boxes, agents.attention[..., None]], axis=2)).astype(int)
    return {"rate": agents.snippets_per_second, "snippets": [each[each[:, 2] > 0].tolist() for each in rows]}


def _near_misses(listing: Listing) -> list[Proposal]:
    """The best that a lower threshold would add."""
    listed = set(listing.proposals)
    others = [each for each in listing.result.highlights(_LOWEST_THRESHOLD) if each not in listed]
    return sorted(others, key=lambda each: -each.score)[:_MAX_NEAR_MISSES]


def render_page(listing: Listing) -> str:
    result, near_misses = listing.result, set(_near_misses(listing))
    strip = [(index + 0.5) / _STRIP_THUMBNAILS * result.duration_seconds for index in range(_STRIP_THUMBNAILS)]
    middles = {each: (each.start_seconds + each.end_seconds) / 2 for each in (*listing.proposals, *near_misses)}
    video, thumbnails = _preview(result, [*strip, *middles.values()])
    lanes = dict(in_lanes(middles))
    segments = [
        vars(each) | {"lane": lane, "thumbnail": thumbnails[middles[each]], "is_listed": each not in near_misses}
        for each, lane in lanes.items()
    ]
    environment = Environment(loader=PackageLoader("abn_client.outputs", "."), autoescape=True, trim_blocks=True)
    environment.filters["clock"] = clock
    return environment.get_template("result_page.html").render(
        signature=RESULTS_SIGNATURE,
        name=listing.key,
        result=result,
        video=video,
        strip=[thumbnails[seconds] for seconds in strip],
        segments=segments,
        lanes=1 + max(lanes.values(), default=0),
        listed=len(listing.proposals),
        lowest_threshold=_LOWEST_THRESHOLD,
        curves=_polylines(result),
        agents=_agents(result),
    )
