"""The same footage must give the same snippets, however it is packed."""

import itertools
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from abn_client.video.inputs import find_inputs
from abn_client.video.reader import ShownFrame
from abn_client.video.snippets import SnippetSampler
from abn_core.config import ExtractorConfig, Sampling
from support.footage import clock_image, clock_video, shown_seconds, video_with_sound, write_video
from support.reading import B_FRAMES, assert_shows_its_own_time, cover_art, read, remux, sampler

PACKINGS = {
    "h264.mp4": {"options": B_FRAMES},
    "h264.mov": {},
    "h264.mkv": {"options": B_FRAMES},
    "h264.ts": {"options": B_FRAMES},
    "h264.m2ts": {},
    "h264.avi": {"options": B_FRAMES},
    "bare.h264": {"options": B_FRAMES, "rate": 25},
    "fragments.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}, "options": B_FRAMES},
    "no-duration.mkv": {"muxer": {"live": "1"}},
    "late.mp4": {"start_seconds": 8.0},
    "late.mkv": {"start_seconds": 100.0},
    "late.ts": {"start_seconds": 36000.0},
    "wrapping.ts": {"start_seconds": round(2**33 / 90000) - 2.0},
    "hevc.mp4": {"codec": "libx265"},
    "ten-bit.mkv": {"codec": "libx265", "pix_fmt": "yuv420p10le"},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"deadline": "realtime"}},
    "av1.mkv": {"codec": "libsvtav1", "options": {"preset": "12"}},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"bf": "2"}},
    "interlaced.ts": {"options": {"flags": "+ildct+ilme"}},
    "grey.mkv": {"codec": "ffv1", "pix_fmt": "gray"},
    "clock.gif": {"codec": "gif", "pix_fmt": "rgb8", "rate": 20},
    "UPPER CASE.MP4": {},
    "rtsp:12:30 видео 動画 %03d.mp4": {},
}


@pytest.mark.parametrize("name", PACKINGS)
def test_containers_and_codecs(name, tmp_path):
    assert_shows_its_own_time(clock_video(tmp_path / name, **PACKINGS[name]))


@pytest.mark.parametrize("rate", [5, 12, 24, 25, Fraction(30000, 1001), 60, 240])
def test_frame_rates(rate, tmp_path):
    path = clock_video(tmp_path / "clock.mp4", rate=rate, options=B_FRAMES)
    assert_shows_its_own_time(path, frame_seconds=0 if rate % 5 == 0 else 1 / rate)


def test_variable_rate_holds_a_frame_for_as_long_as_a_player_does(tmp_path):
    times = [*np.arange(0, 1, 0.02), 1.0, *np.arange(2.1, 3, 0.1), 2.999]
    path = write_video(
        tmp_path / "clock.mkv", ((each, clock_image(each)) for each in times), rate=1000, options=B_FRAMES
    )
    assert [shown_seconds(each) for each in read(path)[0]] == [
        0,
        0.2,
        0.4,
        0.6,
        0.8,
        1,
        1,
        1,
        1,
        1,
        1,
        2.2,
        2.4,
        2.6,
        2.8,
    ]


def test_an_edit_list_hides_what_was_trimmed(tmp_path):
    frames, video = read(remux(clock_video(tmp_path / "whole.mp4"), tmp_path / "trimmed.mp4", shift_seconds=-1))
    assert (shown_seconds(frames[0]), len(frames), video.damage) == (1, 10, None)


def test_a_wrong_stated_duration_changes_nothing(tmp_path):
    content = clock_video(tmp_path / "clock.mkv").read_bytes()
    at = content.index(bytes.fromhex("448988")) + 3
    for milliseconds in (500, 9e9):
        (tmp_path / "wrong.mkv").write_bytes(content[:at] + np.array(milliseconds, ">f8").tobytes() + content[at + 8 :])
        assert_shows_its_own_time(tmp_path / "wrong.mkv")


def test_joined_recordings_change_size_and_clock_midway(tmp_path):
    first = clock_video(tmp_path / "first.ts", seconds=1, start_seconds=500)
    second = write_video(
        tmp_path / "second.ts", ((each, clock_image(1 + each, 120, 192)) for each in np.arange(60) / 30)
    )
    (tmp_path / "joined.ts").write_bytes(first.read_bytes() + second.read_bytes())
    assert_shows_its_own_time(tmp_path / "joined.ts")


def test_cover_art_and_data_ahead_of_the_video_are_passed_over(tmp_path):
    source = clock_video(tmp_path / "clock.mp4")
    with av.open(source) as reading, av.open(tmp_path / "covered.mp4", "w") as writing:
        cover, stream = cover_art(writing), writing.add_stream_from_template(reading.streams.video[0])
        writing.mux(cover.encode(av.VideoFrame(32, 32, "rgb24")) + cover.encode(None))
        for packet in (each for each in reading.demux() if each.size):
            packet.stream = stream
            writing.mux(packet)
    assert_shows_its_own_time(tmp_path / "covered.mp4")
    assert_shows_its_own_time(
        remux(source, tmp_path / "data.ts", ahead=lambda output: output.add_data_stream("bin_data") and [])
    )


@given(
    st.lists(st.integers(1, 90), min_size=1, max_size=25),
    st.builds(
        Sampling,
        snippets_per_second=st.floats(0.5, 12),
        frames=st.integers(1, 5),
        frame_gap_seconds=st.floats(0.02, 0.7),
    ),
    st.integers(1, 4),
)
def test_every_sample_is_the_frame_on_screen(hundredths, sampling, group):
    edges, snippets = np.cumsum([0, *hundredths]) / 100, sampler(sampling, group)
    shown = [
        ShownFrame(av.VideoFrame.from_ndarray(clock_image(start), "rgb24"), start, end, is_last=end == edges[-1])
        for start, end in zip(edges, edges[1:], strict=False)  # noqa: RUF007
    ]
    frames = np.concatenate([each.inputs["frames"][: each.snippets] for each in snippets.groups(shown)])
    assert len(frames) == max(1, int(edges[-1] * sampling.snippets_per_second + 0.5))
    times = np.arange(len(frames))[:, None] / sampling.snippets_per_second + np.add(
        sampling.frame_offsets_seconds, 0.002
    )
    on_screen = np.clip(np.searchsorted(edges, times, "right") - 1, 0, len(shown) - 1)
    assert [[shown_seconds(each) for each in row] for row in frames] == edges[on_screen].tolist()
    assert all(
        snippets.is_wanted(edges[index], edges[index + 1]) for index in set(on_screen.ravel()) - {len(shown) - 1}
    )


REAL_SECONDS = {
    "av1_video.mkv": 5,
    "nasa_13013.mp4": 13,
    "nasa_13013_hdr.mp4": 13,
    "test.avi": 6.56,
    "testsrc2_hdr.mp4": 2,
}
REAL_SECONDS |= {"test_non_zero_start.mp4": 0.4, "unordered.mov": 0.125, "var_fps_video.mp4": 14.93}


def test_real_containers(shared):
    paths = sorted((shared / "data/containers").iterdir())
    assert len(paths) >= 18
    for path in paths:
        frames, video = read(path)
        seconds = REAL_SECONDS.get(path.name, 0.1 if path.name.startswith("video_") else 1)
        assert (video.damage, len(frames)) == (None, max(1, round(5 * seconds))), path
        assert video.duration_seconds == pytest.approx(seconds, abs=0.04), path


@given(st.lists(st.integers(1, 90), min_size=1, max_size=25), st.integers(2, 9), st.integers(1, 2))
def test_key_and_motion_frames_are_the_frames_on_screen(hundredths, group, lag):
    backbone = {"kind": "xclip", "weights": "", "frame_pixels": 48, "motion": True, "every_snippets": group}
    snippets = SnippetSampler(ExtractorConfig(sampling={"snippets_per_second": 5 * lag}, backbone=backbone))
    edges = np.cumsum([0, *hundredths]) / 100
    shown = [
        ShownFrame(av.VideoFrame.from_ndarray(clock_image(start), "rgb24"), start, end, is_last=end == edges[-1])
        for start, end in itertools.pairwise(edges)
    ]
    groups = list(snippets.groups(shown))
    assert sum(each.snippets for each in groups) == max(1, int(edges[-1] * 5 * lag + 0.5))
    for index, each in enumerate(groups):
        times = (index * group + np.arange(group + lag) + 0.5) / (5 * lag) - 0.1 + 0.002
        on_screen = np.clip(np.searchsorted(edges, times, "right") - 1, 0, len(shown) - 1)
        assert [shown_seconds(np.dstack([grey] * 3)) for grey in each.inputs["motion_frames"]] == edges[
            on_screen
        ].tolist()
        assert shown_seconds(each.inputs["frames"][0, 0]) == edges[on_screen[(group + lag) // 2]]
        assert all(snippets.is_wanted(edges[at], edges[at + 1]) for at in set(on_screen) - {len(shown) - 1})


def test_a_picture_that_pauses_under_running_sound_keeps_its_time(tmp_path):
    path = video_with_sound(tmp_path / "gap.ts", [*np.arange(10) / 10, *(21 + np.arange(20) / 10)], sound_seconds=23)
    frames, video = read(path)
    assert (video.damage, video.duration_seconds) == (None, pytest.approx(23, abs=0.2))
    assert [shown_seconds(frames[5 * at]) for at in (2, 20, 22)] == pytest.approx([0.9, 0.9, 22], abs=0.21)


@pytest.mark.parametrize(("name", "side", "count"), [("preview.mp4", 16, 30), ("thumbnail.wmv", 256, 1)])
def test_a_preview_or_a_thumbnail_ahead_of_the_video_is_passed_over(name, side, count, tmp_path):
    with av.open(tmp_path / name, "w") as output:
        extra, main = output.add_stream("mjpeg", rate=10), output.add_stream("mpeg4", rate=10)
        extra.width, extra.height, extra.pix_fmt, main.width, main.height = side, side, "yuvj420p", 96, 64
        for index in range(30):
            if index < count:
                output.mux(extra.encode(av.VideoFrame.from_ndarray(np.zeros((side, side, 3), np.uint8), "rgb24")))
            output.mux(main.encode(av.VideoFrame.from_ndarray(clock_image(index / 10), "rgb24")))
        output.mux(extra.encode(None) + main.encode(None))
    assert_shows_its_own_time(tmp_path / name)


@pytest.mark.parametrize("zeros", [100, 188 * 3, 300_000])
def test_zeros_after_a_whole_recording_are_no_damage(zeros, tmp_path):
    path = clock_video(tmp_path / "padded.ts")
    path.write_bytes(path.read_bytes() + bytes(zeros))
    assert_shows_its_own_time(path)


def test_bare_mjpeg_says_which_rate_it_assumes_and_takes_the_users(tmp_path, caplog):
    path = clock_video(tmp_path / "bare.mjpeg", rate=10, codec="mjpeg", pix_fmt="yuvj420p")
    frames, video = read(path, frames_per_second=10)
    assert (video.duration_seconds, shown_seconds(frames[10]), caplog.text) == (pytest.approx(3), 2, "")
    assert read(path)[1].duration_seconds == pytest.approx(30 / 25)
    assert "25 a second is assumed. Give --frame-rate" in caplog.text


def test_the_collected_recordings(shared):
    paths = [each.path for each in find_inputs([shared / "cases/video"])]
    assert len(paths) == 8
    for path in paths:
        video, seconds = read(path)[1], {"picture-gap.ts": 23, "bare.mjpeg": 4}.get(path.name, 8)
        assert (video.damage, video.duration_seconds) == (
            None,
            pytest.approx(seconds, abs=0.1 if seconds > 8 else 0.01),
        ), path
        assert video.stream.codec_context.width >= 128, path
