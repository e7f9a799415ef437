"""Annotations as labelling tools and public data sets write them."""

import datetime
import json

import numpy as np
import openpyxl
import pytest

from abn_core.errors import AnnotationError, UsageError
from abn_core.formats.annotations import read_annotations
from abn_core.formats.annotations.source import Hints
from abn_core.formats.video_names import VideoFacts
from abn_core.formats.words import read_words
from support.helpers import saved

OPEN_AND_CLOSE = [("first", 1.5, 4, "open"), ("first", 10, 12.5, "close"), ("second", 3, 8, "open")]
BORIS = "Observation id,Media file,Total length,Subject,Behavior,Behavior type,Start (s),Stop (s)\n"


def rows(path, **hints):
    videos = read_annotations(path, Hints(**hints)).videos
    pairs = ((name, zip(truth.segments.round(5).tolist(), truth.labels, strict=True)) for name, truth in videos.items())
    return sorted((name, *segment, label) for name, found in pairs for segment, label in found)


def facts(**videos):
    return lambda: {name: VideoFacts(*each) for name, each in videos.items()}


def timeline(start, end, *labels):
    return {"type": "timelinelabels", "value": {"ranges": [{"start": start, "end": end}], "timelinelabels": labels}}


def test_the_collected_files(shared):
    for path in (shared / "cases/annotations").iterdir():
        if path.name != "predictions.json":
            assert [row for row in rows(path, frames_per_second=10) if row[3]] == OPEN_AND_CLOSE, path
    for name, expected in json.loads((shared / "cases/tools/expected.json").read_text()).items():
        wanted, hints = list(map(tuple, expected["segments"])), {}
        if name == "elan.eaf":  # listed by tier, and all of one recording
            wanted = [("r03_v20_s5", *row[1:]) for row in wanted]
        if name == "boris_aggregated.tsv":  # listed on the shared clock
            hints = {"videos": facts(video_test_25fps_180s=[179.96], video_test_25fps_360s=[359.96])}
            offsets = [179.96 * ("360s" in row[0]) for row in wanted]
            wanted = [
                (v, round(a - by, 5), round(b - by, 5), c) for (v, a, b, c), by in zip(wanted, offsets, strict=True)
            ]
        if name.startswith("mstcn"):
            wanted, hints = [("mstcn_rgb-26-1", *row[1:]) for row in wanted], {"frames_per_second": 1}
        assert rows(shared / "cases/tools" / name, **hints) == sorted(wanted), name


def test_label_studio_reads_what_was_reviewed_at_the_videos_own_rate(tmp_path, caplog):
    def task(video, *annotations):
        return {
            "data": {"video": video},
            "annotations": annotations,
            "predictions": [{"result": [timeline(1, 9, "x")]}],
        }

    earlier = {"result": [timeline(1, 2, "wrong")], "updated_at": "2026-01-01"}
    later = {"result": [timeline(11, 30, "run", "shout"), {"type": "choices", "value": {}}], "updated_at": "2026-02-01"}
    tasks = [
        task("/data/upload/3/0a1b2c3d-a%20b.mp4", later, earlier),
        task("/data/local-files/?d=v/calm.mp4", {"result": []}),
    ]
    path = saved(
        tmp_path, json.dumps([*tasks, task("new.mp4"), task("skipped.mp4", {"was_cancelled": True})]), "t.json"
    )
    with pytest.raises(UsageError, match="Give --frame-rate"):
        read_annotations(path)
    known = facts(**{"a b": (9, 10), "calm": (9, 25), "new": (9, 25)})
    assert rows(path, videos=known) == [("a b.mp4", 1, 3, "run"), ("a b.mp4", 1, 3, "shout")]
    assert list(read_annotations(path, Hints(frames_per_second=5)).videos) == ["a b.mp4", "v/calm.mp4"]
    assert "not annotated yet and are left out: new.mp4, skipped.mp4" in caplog.text


def test_boris_parts_a_shared_clock_and_never_guesses_where(tmp_path):
    path = saved(tmp_path, BORIS + "1,a.mp4,30,,run,STATE,8,12\n1,b.mp4,30,,run,STATE,15,16\n1,b.mp4,30,,p,POINT,17,17")
    expected = [("a.mp4", 8, 10, "run"), ("b.mp4", 0, 2, "run"), ("b.mp4", 5, 6, "run")]
    assert rows(path, videos=facts(a=[10], b=[20])) == expected
    for known in (dict, facts(a=[5], b=[20])):  # the second leaves room for a file without events
        with pytest.raises(AnnotationError, match="share one clock"):
            rows(path, videos=known)
    newer = ["Observation id,Source,Media duration (s),Subject,Behavior,Behavior type,Time,Media file name"]
    events = [("START", 8), ("STOP", 12), ("START", 15), ("STOP", 16)]
    newer += [f"1,player #1:a.mp4;b.mp4,10.0;20.0,,run,{kind},{seconds},a.mp4" for kind, seconds in events]
    assert rows(saved(tmp_path, "\n".join(newer))) == expected
    with pytest.raises(AnnotationError, match="row 4: no STOP"):
        rows(saved(tmp_path, "\n".join(newer[:-1])))


def test_via_names_a_segment_by_its_option(tmp_path):
    metadata = {
        "a": {"vid": "1", "z": [1, 2.5], "xy": [], "av": {"1": "_DEFAULT", "2": "1"}},
        "b": {"vid": "1", "z": [4]},
    }
    project = {
        "project": {},
        "view": {"1": {"fid_list": ["7"]}},
        "file": {"7": {"fname": "a.mp4"}},
        "metadata": metadata,
    }
    project["attribute"] = {"1": {"options": {}}, "2": {"options": {"0": "walk", "1": "run"}}}
    assert rows(saved(tmp_path, json.dumps(project), "via.json")) == [("a.mp4", 1, 2.5, "run")]


def test_a_folder_mixes_forms_and_frame_labels_span_their_video(tmp_path):
    saved(tmp_path, "SIL\n" * 15 + "open\n" * 25 + "SIL\n" * 60 + "close\n" * 25 + "SIL\n" * 75, "first.txt")
    saved(tmp_path, json.dumps([{"file": "second", "segment": [3, 8], "action": "open"}]), "more.json")
    saved(tmp_path, "These are the labels.", "readme.txt")
    assert rows(tmp_path, videos=facts(first=(20, 30))) == OPEN_AND_CLOSE
    saved(tmp_path, "id,actions,length\nsecond,open 3 8,20")
    with pytest.raises(AnnotationError, match="second is annotated in"):
        rows(tmp_path, frames_per_second=10)


def test_a_workbook_gives_what_its_csv_does(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "labels.xlsx"
    clock = [datetime.time(0, 0, 10), datetime.timedelta(seconds=12.5)]
    for row in (
        ["Study"],
        [],
        ["Video", "Start", "End", "Label"],
        ["first", 1.5, 4, "open"],
        ["first", *clock, "close"],
    ):
        book.active.append(row)
    book.active.append(["second", "0:03", "8", "open"])
    notes = book.create_sheet("Notes")
    book.save(path)
    assert rows(path) == OPEN_AND_CLOSE
    assert read_words_of(tmp_path, "café", "run") == ["café", "run"]
    notes.append(["checked twice"])
    book.save(path)
    with pytest.raises(UsageError, match="has the sheets Sheet, Notes"):
        rows(path)
    assert rows(path, columns="sheet=Sheet") == OPEN_AND_CLOSE
    with pytest.raises(AnnotationError, match="not an Excel workbook"):
        rows(saved(tmp_path, "video,start,end", "text.xlsx"))


def read_words_of(folder, *words):
    book = openpyxl.Workbook()
    for word in ("Label", *words):
        book.active.append([word])
    book.save(folder / "words.xlsx")
    return read_words(folder / "words.xlsx")


def test_a_few_reversed_rows_are_named_and_skipped_and_many_are_refused(tmp_path, caplog):
    good = [f"a,{start},{start + 1}" for start in range(200)]
    segments = read_annotations(saved(tmp_path, "\n".join(["video,start,end", "a,9,2", *good]))).videos["a"].segments
    np.testing.assert_array_equal(segments[:, 0], range(200))
    assert "row 2: the segment ends (2 s) before it starts (9 s)" in caplog.text
    with pytest.raises(AnnotationError, match=r"and 1 more\. Swap"):
        rows(saved(tmp_path, "\n".join(["video,start,end", *["a,9,2"] * 3, *good])))


def test_a_tools_table_survives_a_spreadsheet(tmp_path):
    resaved = BORIS.replace(",", ";") + "1;a.mp4;30,000;;run;STATE;3,300;12,125"
    assert rows(saved(tmp_path, resaved)) == [("a.mp4", 3.3, 12.125, "run")]
    path = saved(tmp_path, "ID,Actions,Length\na,open 3 8,20\nTotal,,20")
    assert list(read_annotations(path).videos) == ["a"]
