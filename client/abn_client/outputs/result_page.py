"""One self-contained HTML page: the video, its segments, the boundary curves and the agents."""

import base64
import io
import math
from collections import deque
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader
from PIL import Image

from abn_client.outputs.listing import Listing, clock
from abn_client.result import Result
from abn_client.video.encoding import Mp4Writer
from abn_client.video.reader import open_video
from abn_core.formats.results import RESULTS_SIGNATURE

_VIDEO_BUDGET_BITS = 8 * 40e6
_STRIP_THUMBNAILS, _THUMBNAIL_PIXELS = 12, 160
_MAX_CURVE_POINTS = 2000


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _thumbnail(image: np.ndarray) -> str:
    picture, buffer = Image.fromarray(image), io.BytesIO()
    picture.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    picture.save(buffer, "JPEG", quality=75)
    return _data_url("image/jpeg", buffer.getvalue())


def _preview(result: Result, thumbnail_seconds: list[float]) -> tuple[str, dict[float, str]]:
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


def _polylines(result: Result) -> dict[str, str]:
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


def _agents(result: Result) -> dict[str, Any]:
    """For each snippet, [left, top, right, bottom, attention] of each person, in percent."""
    if result.agents is None:
        return {"rate": 1, "snippets": []}
    rows = np.rint(100 * np.concatenate([result.agents.boxes, result.agents.attention[..., None]], axis=2)).astype(int)
    return {"rate": result.agents.snippets_per_second, "snippets": [each[each[:, 2] > 0].tolist() for each in rows]}


def render_page(listing: Listing) -> str:
    result, segments = listing.result, []
    strip = [(index + 0.5) / _STRIP_THUMBNAILS * result.duration_seconds for index in range(_STRIP_THUMBNAILS)]
    middles = [(each.start_seconds + each.end_seconds) / 2 for each in listing.proposals]
    video, thumbnails = _preview(result, strip + middles)
    lane_ends: list[float] = []
    for each, middle in sorted(zip(listing.proposals, middles, strict=True), key=lambda pair: pair[0].start_seconds):
        lane = next((index for index, end in enumerate(lane_ends) if end <= each.start_seconds + 1e-6), len(lane_ends))
        lane_ends[lane : lane + 1] = [each.end_seconds]
        segments.append(vars(each) | {"lane": lane, "thumbnail": thumbnails[middle]})
    environment = Environment(loader=PackageLoader("abn_client.outputs", "."), autoescape=True, trim_blocks=True)
    environment.filters["clock"] = clock
    return environment.get_template("result_page.html").render(
        signature=RESULTS_SIGNATURE,
        name=listing.key,
        result=result,
        video=video,
        strip=[thumbnails[seconds] for seconds in strip],
        segments=segments,
        lanes=max(1, len(lane_ends)),
        curves=_polylines(result),
        agents=_agents(result),
    )
