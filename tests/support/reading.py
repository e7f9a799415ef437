"""Reads and repacks test videos."""

import av
import numpy as np
import pytest

from abn_client.video.reader import open_video
from abn_client.video.snippets import SnippetSampler
from abn_core.config import BackboneConfig, DetectorConfig, ExtractorConfig, Sampling
from support.footage import shown_seconds


def sampler(sampling=None, group=5):
    backbone = BackboneConfig(kind="xclip", weights="", frame_pixels=48)
    detector = DetectorConfig(kind="detr", weights="", height_pixels=32, width_pixels=48, every_snippets=group)
    return SnippetSampler(ExtractorConfig(sampling=sampling or Sampling(), backbone=backbone, detector=detector))


def read(path, frames_per_second=None):
    """Each snippet's first frame, and the reader."""
    snippets = sampler()
    with open_video(path, frames_per_second) as video:
        groups = list(snippets.groups(video.frames(snippets.is_wanted)))
    return np.concatenate([each.inputs["frames"][: each.snippets, 0] for each in groups]), video


def assert_shows_its_own_time(path, seconds=3.0, frame_seconds=0.0):
    frames, video = read(path)
    assert video.damage is None
    assert video.duration_seconds == pytest.approx(seconds, abs=0.011)
    late = np.arange(round(seconds * 5)) / 5 - [shown_seconds(each) for each in frames]
    assert late.min() > -0.006
    assert late.max() < frame_seconds + 0.006


def remux(source, target, shift_seconds=0.0, muxer=None, ahead=None):
    with av.open(source) as reading, av.open(target, "w", options=muxer or {}) as writing:
        extra = ahead(writing) if ahead else []
        stream = writing.add_stream_from_template(reading.streams.video[0])
        writing.mux(extra)
        for packet in (each for each in reading.demux(video=0) if each.size):
            shift = round(shift_seconds / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
            writing.mux(packet)
    return target


B_FRAMES = {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}


def silence(output, seconds):
    stream = output.add_stream("aac", rate=8000, layout="mono")
    frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds), np.float32), "fltp", "mono")
    frame.sample_rate, frame.pts = 8000, 0
    return stream, frame


def cover_art(output):
    stream = output.add_stream("png")
    stream.width, stream.height, stream.pix_fmt, stream.disposition = (
        32,
        32,
        "rgb24",
        av.stream.Disposition.attached_pic,
    )
    return stream
