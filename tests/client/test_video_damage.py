"""A damaged or wrong file never passes as a whole video."""

import socket

import av
import numpy as np
import pytest
from PIL import Image

from abn_client.video.reader import open_video
from abn_core.errors import AbnError
from support.footage import clock_image, clock_video, write_video
from support.reading import cover_art, read, remux, silence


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


def test_frames_over_the_limit_are_refused_as_such(tmp_path, monkeypatch):
    monkeypatch.setattr("abn_client.video.container.MAX_FRAME_PIXELS", 1000)
    (tmp_path / "raw.y4m").write_bytes(b"YUV4MPEG2 W64 H64 F1:1 Cmono\n" + 2 * (b"FRAME\n" + bytes(64 * 64)))
    pictures = noisy_video(tmp_path / "pictures.mov", codec="png", pix_fmt="rgb24")
    for path in (noisy_video(tmp_path / "coded.mp4"), tmp_path / "raw.y4m", pictures):
        with pytest.raises(AbnError, match="over the limit of 16K"):
            read(path)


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


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm", "live.mkv"])
def test_fifty_hours_are_refused_before_any_is_decoded(name, tmp_path):
    frames = ((3600 * hour, clock_image(0)) for hour in range(51))
    path = write_video(tmp_path / name, frames, rate=1, **(CUTTABLE[name] if name != "a.mp4" else {}))
    with pytest.raises(AbnError, match="48 hours"), open_video(path):
        pass
