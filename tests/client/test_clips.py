"""Segments cut out as files."""

import av
import numpy as np
import pytest

from abn_client.outputs.clips import cut_clips
from abn_client.result import Proposal
from abn_core.errors import AbnError
from support.footage import clock_image, clock_video, shown_seconds, video_with_sound
from support.helpers import result_of


def test_clips_are_accurate_to_the_frame(tmp_path):
    source = clock_video(
        tmp_path / "clock.ts", seconds=4, rate=25, start_seconds=50, options={"x264-params": "bframes=3:b-adapt=0"}
    )
    spans = [(0.52, 1.4), (1.0, 1.2), (3.0, 4.0)]
    for _ in range(2):  # its own clips may be replaced
        cut_clips(result_of(source), "clock", [Proposal(*each, 1, "../a b") for each in spans], tmp_path / "clips")
    for path, (start, end) in zip(sorted((tmp_path / "clips").iterdir()), spans, strict=True):
        with av.open(path) as container:
            shown = [
                (frame.time, shown_seconds(frame.to_ndarray(format="rgb24"))) for frame in container.decode(video=0)
            ]
            assert container.duration / 1e6 == pytest.approx(end - start, abs=1e-3)
        times = np.arange(round((end - start) * 25)) / 25
        np.testing.assert_allclose(shown, np.c_[times, start + times], atol=1e-3)


def test_clips_keep_their_sound_in_step(tmp_path):
    with av.open(tmp_path / "beep.mkv", "w") as output:
        video, audio = output.add_stream("libx264", rate=10), output.add_stream("flac", rate=8000, layout="mono")
        video.width, video.height = 96, 64
        seconds = np.arange(4 * 8000) / 8000
        sound = av.AudioFrame.from_ndarray(
            (20000 * np.sin(3000 * seconds) * (seconds >= 2.5)).astype(np.int16)[None], "s16", "mono"
        )
        sound.sample_rate, sound.pts = 8000, 0
        packets = [
            packet
            for i in range(40)
            for packet in video.encode(av.VideoFrame.from_ndarray(clock_image(i / 10), "rgb24"))
        ]
        output.mux(packets + video.encode(None) + audio.encode(sound) + audio.encode(None))
    cut_clips(result_of(tmp_path / "beep.mkv"), "beep", [Proposal(2, 3, 1)], tmp_path / "clips")
    with av.open(next((tmp_path / "clips").iterdir())) as container:
        loud = [frame.time for frame in container.decode(audio=0) if np.abs(frame.to_ndarray()).max() > 0.1]
    assert (loud[0], loud[-1]) == pytest.approx((0.5, 1), abs=0.04)


def test_damaged_sound_is_reported_and_the_rest_stays_in_step(tmp_path):
    source = video_with_sound(tmp_path / "whole.mkv", np.arange(40) / 10, sound_seconds=4)
    with av.open(source) as container:
        spoilt = [
            bytes(each) for each in container.demux(audio=0) if each.size and 1.4 < each.pts * each.time_base < 1.8
        ]
    content = source.read_bytes()
    for packet in spoilt:
        content = content.replace(packet, b"\x5a" * len(packet))
    (damaged := tmp_path / "damaged.mkv").write_bytes(content)
    cut_clips(result_of(damaged), "after", [Proposal(3, 4, 1)], tmp_path)
    with pytest.raises(AbnError, match=r"The sound of .* is damaged, so 1 of its clips"):
        cut_clips(result_of(damaged), "across", [Proposal(1, 3, 1)], tmp_path)
    with av.open(next(tmp_path.glob("across*"))) as container:
        loud = [frame.time for frame in container.decode(audio=0) if np.abs(frame.to_ndarray()).max() > 0.1]
    assert loud[-1] == pytest.approx(2, abs=0.05)
