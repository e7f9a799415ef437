"""The same footage must give the same snippets, however it is packed."""

import socket
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from abn_client.video.reader import ShownFrame, open_video
from abn_client.video.snippets import SnippetSampler
from abn_core.config import BackboneConfig, DetectorConfig, ExtractorConfig, Sampling
from abn_core.errors import AbnError
from footage import clock_image, clock_video, shown_seconds, write_video


def sampler(sampling=None, group=5):
    backbone = BackboneConfig(kind="xclip", weights="", frame_pixels=48)
    detector = DetectorConfig(kind="detr", weights="", height_pixels=32, width_pixels=48, every_snippets=group)
    return SnippetSampler(ExtractorConfig(sampling=sampling or Sampling(), backbone=backbone, detector=detector))


def read(path):
    """Each snippet's first frame, and the reader."""
    snippets = sampler()
    with open_video(path) as video:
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


def marked(height, width):
    image = np.full((height, width, 3), 30, np.uint8)
    image[: height // 4, : width // 8] = (230, 40, 40)
    return image


def marked_corner(image):
    corners = {"top left": (2, 1), "top right": (2, -2), "bottom left": (-3, 1), "bottom right": (-3, -2)}
    return [name for name, at in corners.items() if image[at][0] > 150]


@pytest.mark.parametrize(
    ("degrees", "is_mirrored", "corner"),
    [
        (0, False, "top left"),
        (90, False, "bottom left"),
        (180, False, "bottom right"),
        (-90, False, "top right"),
        (0, True, "top right"),
    ],
)
def test_phone_rotation(degrees, is_mirrored, corner, tmp_path):
    frames = [(index / 30, marked(64, 96)) for index in range(6)]
    path = write_video(
        tmp_path / "phone.mov", frames, prepare=lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored)
    )
    assert marked_corner(read(path)[0][0]) == [corner]


@pytest.mark.parametrize(
    ("height", "width", "aspect"), [(40, 400, 1), (320, 90, 1), (75, 101, 1), (64, 64, Fraction(16, 9))]
)
def test_nothing_is_cropped_from_any_shape(height, width, aspect, tmp_path):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)

    frames = [(index / 30, marked(height, width)) for index in range(6)]
    assert marked_corner(
        read(write_video(tmp_path / "shape.mp4", frames, pix_fmt="yuv444p", prepare=prepare))[0][0]
    ) == ["top left"]


def pq(nits):
    power = (nits / 10000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def coded_signal(colour, transfer):
    """A standard-range colour as BT.2408 maps it into HDR."""
    if transfer == 1:
        return colour
    light = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]) @ colour**2.4 * 203
    scene = light / 1000 * (light / 1000 @ [0.2627, 0.678, 0.0593]) ** (-1 / 6)
    hlg = np.where(
        scene <= 1 / 12, np.sqrt(3 * scene), 0.17883277 * np.log(np.abs(12 * scene - 0.28466892)) + 0.55991073
    )
    return pq(light) if transfer == 16 else hlg


@pytest.mark.parametrize(
    ("matrix", "is_full_range", "transfer", "bits"),
    [(6, False, 1, 8), (1, False, 1, 8), (1, True, 1, 8), (1, False, 1, 10), (9, False, 16, 10), (9, False, 18, 10)],
    ids=["601", "709", "full range", "ten-bit", "PQ", "HLG"],
)
def test_colour_coding(matrix, is_full_range, transfer, bits, tmp_path):
    colour = np.array([200, 120, 60])
    red, blue = {6: (0.299, 0.114), 1: (0.2126, 0.0722), 9: (0.2627, 0.0593)}[matrix]
    signal = coded_signal(colour / 255, transfer)
    luma = signal @ [red, 1 - red - blue, blue]
    planes = np.array([luma, (signal[2] - luma) / (2 - 2 * blue), (signal[0] - luma) / (2 - 2 * red)])
    codes = (planes * 255 + [0, 128, 128] if is_full_range else planes * [219, 224, 224] + [16, 128, 128]) * 2 ** (
        bits - 8
    )
    pix_fmt, tags = (
        "yuv444p" + "10le" * (bits == 10),
        {"colorspace": matrix, "color_range": 1 + is_full_range, "color_trc": transfer},
    )

    def tagged(target):
        for name, value in tags.items():
            setattr(target, name, value)
        return target

    def frame():
        made = av.VideoFrame(64, 64, pix_fmt)
        for plane, code in zip(made.planes, codes, strict=True):
            plane.update(
                np.full(plane.buffer_size // (1 + (bits > 8)), round(code), np.uint16 if bits > 8 else np.uint8)
            )
        return tagged(made)

    path = write_video(
        tmp_path / "colour.mkv",
        [(i / 30, frame()) for i in range(4)],
        pix_fmt=pix_fmt,
        prepare=lambda s: tagged(s.codec_context),
    )
    np.testing.assert_allclose(read(path)[0][0, 20, 20], colour, atol=3)


def noisy_video(path, **settings):
    random = np.random.default_rng(0)
    return write_video(
        path, ((i / 20, random.integers(0, 255, (64, 96, 3), np.uint8)) for i in range(80)), rate=20, **settings
    )


CUTTABLE = {
    "a.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}, "options": {"g": "10"}},
    "a.mkv": {},
    "a.webm": {"codec": "libvpx-vp9", "options": {"deadline": "realtime"}},
    "a.avi": {"codec": "mpeg4"},
    "a.ts": {},
    "a.gif": {"codec": "gif", "pix_fmt": "rgb8"},
    "faststart.mp4": {},
    "live.mkv": {"muxer": {"live": "1"}},
}


@pytest.mark.parametrize("name", CUTTABLE)
def test_a_video_cut_short_says_where_it_stops(name, tmp_path):
    path = noisy_video(tmp_path / name, **CUTTABLE[name])
    if name == "faststart.mp4":
        path = remux(path, tmp_path / "moved.mp4", muxer={"movflags": "faststart"})
    assert read(path)[1].damage is None
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 5 | 1])
    frames, video = read(path)
    assert 2 <= len(frames) < 20
    assert f"{video.duration_seconds:.1f} s" in video.damage


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi", "a.webm"])
def test_damage_in_the_middle_never_passes_as_whole(name, tmp_path):
    path = noisy_video(tmp_path / name, **(CUTTABLE[name] if name != "a.mp4" else {}))
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) * 5 // 8] = bytes(len(content) * 5 // 8 - len(content) // 2)
    path.write_bytes(content)
    assert "damaged" in read(path)[1].damage


def test_files_that_are_not_videos_get_their_cause(tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "notes.mp4").write_text("not a video\n" * 50)
    (tmp_path / "no-index.mp4").write_bytes(noisy_video(tmp_path / "whole.mp4").read_bytes()[:9000])
    for suffix in ("png", "jpg", "gif"):
        Image.new("RGB", (64, 64)).save(tmp_path / f"still.{suffix}")
    with av.open(tmp_path / "song.mp4", "w") as output:
        cover, (stream, frame) = cover_art(output), silence(output, 1)
        output.mux(cover.encode(av.VideoFrame(32, 32, "rgb24")) + stream.encode(frame) + stream.encode(None))
    write_video(tmp_path / "endless.mkv", [(each, clock_image(0)) for each in (0, 1, 1e6)])
    causes = {
        "missing.mp4": "does not exist",
        "empty.mp4": "is empty",
        "notes.mp4": "not a video",
        "song.mp4": "only audio",
    }
    causes |= {"no-index.mp4": "cut short", "endless.mkv": "48 hours"} | {
        f"still.{each}": "still image" for each in ("png", "jpg", "gif")
    }
    for name, cause in causes.items():
        with pytest.raises(AbnError, match=cause):
            read(tmp_path / name)


def test_a_local_file_cannot_name_another_file_or_an_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clock_video(tmp_path / "other.ts")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n"
        contents = [playlist.format("other.ts"), playlist.format(f"http://127.0.0.1:{listener.getsockname()[1]}/a.ts")]
        for content in (*contents, "ffconcat version 1.0\nfile other.ts\n"):
            for name in ("list.m3u8", "list.mp4"):
                (tmp_path / name).write_text(content)
                with pytest.raises(AbnError, match="not a video"):
                    read(tmp_path / name)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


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
