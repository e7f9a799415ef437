import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from abn_core.errors import AbnError, UsageError
from abn_core.formats.annotations import read_annotations
from abn_core.formats.annotations.source import Hints
from abn_core.formats.features import FeatureSource
from abn_core.formats.results import read_predictions
from abn_core.formats.video_names import match_names
from abn_core.formats.words import read_words, tidy
from support.helpers import saved

EXPECTED = {"a": [(1.5, 62.25, "café"), (70, 80, "sit, then stand")], "b": []}


def rows(path):
    videos = read_annotations(path).videos
    return {
        name: [(*each, label) for each, label in zip(truth.segments.tolist(), truth.labels, strict=True)]
        for name, truth in videos.items()
    }


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('video,start,end,label\na,1.5,62.25,café\na,70,80,"sit, then stand"\nb,,,\n', "utf-8"),
        (
            "sep=;\r\nVideo;Start (s);End (s);Label\r\na;1,5;62,25;café\r\na;70;80;sit, then stand\r\nb;;;\r\n;;;\r\n",
            "utf-8-sig",
        ),
        (
            "Label\tFile name\tEnd time\tStart time\ncafe\u0301\ta\t01:02.25\t00:01.5\n"
            "sit, then stand\ta\t0:01:20\t1:10\n\tb\t\t\n",
            "utf-16",
        ),
        ("Study\n\nvideo;start;end;label\ra;00:01,5;01:02,25; café \ra;70 s;80 s;sit, then stand\rb;;;", "utf-8"),
        ("Datei;Beginn;Ende;Aktion\na;1,5;62,25;café\na;70;80;sit, then stand\nb;;;\n", "utf-8"),
        ('a,1.5 s,62.25 s,café\na,70,80,"sit, then stand"\nb,,,\n', "utf-8"),
        ('b,,,\na,1.5,62.25,café\na,70,80,"sit, then stand"\nTotal,71.5,142.25,\n', "utf-8"),
        ("video\tstart\tend\tclass_name\na\t1.500\t62.250\tcafé\na\t70\t80\tsit, then stand\nb\t\t\t\n", "utf-8"),
        ('a,"1,5","62,25",café\na,70,80,"sit, then stand"\nb,,,\n', "utf-8"),
    ],
)
def test_spreadsheets_as_people_save_them(text, encoding, tmp_path):
    assert rows(saved(tmp_path, text, encoding=encoding)) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("video,start,end\na,1,2\na,5,3\n", r"labels.csv, row 3: the segment ends \(3 s\) before"),
        ("video,start,end,subset\na,1,2,holdout\n", "row 2: unknown subset 'holdout'"),
        ("video,start,end,subset\na,1,2,train\nb,1,2,\n", "row 3: no subset"),
        ("video,start,end,subset\na,1,2,train\na,3,4,test\n", "row 3: a has another subset"),
        ('video,start,end\na,1.5,"1,234"\n', "row 2: '1,234' could be decimals or thousands"),
        ("video,start,end\na,1,5,2,5\n", "row 2: more cells than headings"),
        ("video,start,end\na,soon,2\n", "row 2: 'soon' is not a time"),
        ("video,start,end\na,1,\n", "row 2: '' is not a time"),
        ("video,start,end\n,1,2\n", "row 2: no video name"),
        ("video,start_frame,end_frame\na,10,20\n", "is 'end_frame' each segment's end, in seconds"),
        ("video,start,duration\na,10,20\n", 'or "length=duration"'),
        ("Video;Beginn;Länge;Aktion\na;1,5;4,0;Sturz\n", 'or "length=Länge"'),
        ("a,1.5,4,fall\nb,1,5,6,5,fall\n", "row 2: more than 4 cells"),
        ("video,start,end,video duration\na,1,2,9\nb,1,2,0\n", "row 3: a video duration of 0 s"),
        ("video,start,end,label,fold\na,1,2,x,train\nb,1,2,x,test\n", "'fold' may hold it.*subset=HEADING"),
        ("video,start,end,what,take\na,1,2,open,1\n", "headed 'label', but 'what' may hold it"),
        ("vídeo,inicio,fin,etiqueta,conjunto\na,1,2,x,train\n", "'conjunto' may hold it"),
        ("video,start,end\na,1,2\nb,4,6\nYhteensä,5,8\n", "row 4 adds up the rows above"),
        ('video,start,end,label\na,1,2,"open\nb,3,4,shut\n', "quote"),
        ("video,start,end\n", "lists no video"),
    ],
)
def test_doubtful_spreadsheets_name_the_row_and_the_cause(text, message, tmp_path):
    with pytest.raises(AbnError, match=message):
        read_annotations(saved(tmp_path, text))


def test_a_legacy_code_page_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(AbnError, match="CSV UTF-8"):
        read_annotations(saved(tmp_path, "video,start,end,label\na,1,2,café\n", encoding="cp1252"))


names = (
    st.text(st.characters(categories=["L", "N"], include_characters=" ,;\"'"), min_size=1, max_size=8)
    .map(tidy)
    .filter(bool)
)


@given(
    st.lists(st.tuples(names, st.integers(0, 500000), st.integers(0, 90000), names), min_size=1, max_size=6),
    st.sampled_from([(",", "."), (";", ","), ("\t", ","), (",", ","), (";", ".")]),
    st.booleans(),
)
def test_any_locale_and_json_read_the_same(tmp_path_factory, entries, locale, uses_clock):
    def written(hundredths):
        minutes, rest = divmod(hundredths, 6000)
        return (f"{minutes}:{rest / 100:05.2f}" if uses_clock else f"{hundredths / 100:.2f}").replace(".", locale[1])

    text, database = io.StringIO(), {}
    csv.writer(text, delimiter=locale[0]).writerows(
        [
            ("video", "start", "end", "label"),
            *((video, written(at), written(at + length), label) for video, at, length, label in entries),
        ]
    )
    for video, at, length, label in entries:
        entry = {"segment": [at / 100, str((at + length) / 100)], "label": label}
        database.setdefault(video, {"annotations": []})["annotations"].append(entry)
    folder = tmp_path_factory.mktemp("locale")
    ours, theirs = (
        read_annotations(each).videos
        for each in (saved(folder, text.getvalue()), saved(folder, json.dumps({"database": database}), "a.json"))
    )
    assert list(ours) == list(theirs) == list(database)
    for name, truth in ours.items():
        np.testing.assert_allclose(truth.segments, theirs[name].segments)
        assert truth.labels == theirs[name].labels


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '{"database": {"a": {"annotations": [{"segment": [1, 2]}, {"segment": [4, 3]}]}}}',
            "video a, segment 2: the segment ends",
        ),
        ('{"database": {"a": {"annotations": [{"segment": [1]}]}}}', "video a, segment 1: expected"),
        ('{"database": {"a": {"annotations": [{"segment": [1, NaN]}]}}}', "not finite"),
        ('{"database": {"a": {"annotations": []}, "a": {"annotations": []}}}', "'a' twice"),
        ('{"database": {"a": {"annot', "cut short"),
        ('{"results": {}}', "holds predictions"),
        ("[" * 100000, "not valid JSON"),
    ],
    ids=range(7),
)
def test_broken_json_names_the_cause(text, message, tmp_path):
    with pytest.raises(AbnError, match=message):
        read_annotations(saved(tmp_path, text, "a.json"))


def test_broken_predictions_name_the_entry(tmp_path):
    for entry in ('{"segment": [2, 1], "score": 1}', '{"segment": [1, 2], "score": NaN}', '{"segment": [1, 2]}'):
        with pytest.raises(AbnError, match="video a, entry 1"):
            read_predictions(saved(tmp_path, f'{{"results": {{"a": [{entry}]}}}}', "p.json"))


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(2 << 30)
    with pytest.raises(AbnError, match="over the limit"):
        read_annotations(tmp_path / "huge.json")


def test_names_match_loosely_but_never_by_guess():
    found = match_names(
        ["v_abc", "Day 1.MP4", "x", "v_x", "cam\\left.mov"], ["abc", "day 1", "v_x", "x", "cam/left", "other/left"]
    )
    assert found == {"v_abc": "abc", "Day 1.MP4": "day 1", "x": "x", "v_x": "v_x", "cam\\left.mov": "cam/left"}
    with pytest.raises(AbnError, match="Cannot tell"):
        match_names(["left"], ["cam/left", "other/left"])


def test_every_real_form(shared):
    forms = shared / "data/annotation-forms"
    reference = read_annotations(forms / "thumos_txt").subset("Test")
    assert (len(reference), sum(len(each.labels) for each in reference.values())) == (213, 3358)
    assert sum(len(each.ambiguous) for each in reference.values()) == 99
    for name, count in (("test_Annotation.csv", 213), ("actionformer_style.json", 10), ("thumos_gt.json", 210)):
        videos = read_annotations(forms / name).subset("testing")
        assert len(videos) == count
        for video, truth in videos.items():
            assert {*map(tuple, truth.segments)} == {*map(tuple, reference[video].segments)}, (name, video)
    ballet = read_annotations(forms / "bmn_style.json").videos["v_QOlSCBRmfWY"]
    assert (ballet.duration_seconds, ballet.labels, ballet.segments.round(1).tolist()) == (
        82.73,
        ["Ballet"],
        [[6.2, 77.7]],
    )
    classes = read_words(forms / "activitynet_classes.csv")
    assert (len(classes), classes[0]) == (200, "Applying sunscreen")
    features = FeatureSource(forms / "mmaction2_features.csv").read()["environment"]
    np.testing.assert_allclose(
        features, np.loadtxt(forms / "mmaction2_features.csv", delimiter=",", skiprows=1), rtol=1e-6
    )


def test_feature_tables_keep_every_row_and_their_columns_order(tmp_path):
    for text in (
        "f0,f1,f2\n0.5,1,-3\n2,4,6\n",
        "f2;f0;f1;\r\n-3;0,5;1;\r\n6;2;4;\r\n",
        "0,1,2\n0.5,1,-3\n2,4,6",
        "0.5\t1\t-3\n2\t4\t6",
    ):
        assert FeatureSource(saved(tmp_path, text)).read()["environment"].tolist() == [[0.5, 1, -3], [2, 4, 6]]
    with pytest.raises(AbnError, match="#DIV/0!"):
        FeatureSource(saved(tmp_path, "f0,f1,f2\n#DIV/0!,1,-3\n2,4,6\n")).read()


@given(st.permutations(range(6)), st.sampled_from(",;\t"), st.booleans())
def test_columns_maps_any_heading_in_any_order(tmp_path_factory, order, delimiter, by_number):
    table = [["vídeo", "inicio", "largo", "qué pasó", "conjunto", "notas"], ["a", "2", "3", "caída", "test", "oscuro"]]
    path = saved(
        tmp_path_factory.mktemp("columns"), "\n".join(delimiter.join(row[at] for at in order) for row in table)
    )
    roles = ("video", "start", "length", "label", "subset")
    columns = ",".join(f"{role}={order.index(at) + 1 if by_number else table[0][at]}" for at, role in enumerate(roles))
    truth = read_annotations(path, Hints(columns)).videos["a"]
    assert (truth.segments.tolist(), truth.labels, truth.subset) == ([[2, 5]], ["caída"], "testing")


def test_it_says_how_the_columns_were_read(tmp_path, caplog):
    caplog.set_level("INFO")
    path = saved(
        tmp_path, "file,from,to,class_name,partition,notes\na,1,2,Fall,test,dark\na,3,4,fall,test,\nb,1,2,Fall,train,"
    )
    videos = read_annotations(path).videos
    assert (videos["a"].labels, videos["a"].subset, videos["b"].subset) == (["Fall", "Fall"], "testing", "training")
    assert "'class_name' as label, 'partition' as subset. Not read: 'notes'" in caplog.text
    assert "Reading 'fall' as 'Fall'" in caplog.text
    assert read_annotations(path, Hints("label=notes,subset=")).videos["a"].labels == ["dark", ""]
    for columns, message in (("label=verb", "no column 'verb'. It has 'file'"), ("colour=notes", "The roles are")):
        with pytest.raises(UsageError, match=message):
            read_annotations(path, Hints(columns))


def test_the_collected_sheets_and_word_lists(shared):
    sheets = shared / "cases/sheets"
    assert rows(sheets / "unit-in-first-row.csv") == {"a.mp4": [(1.5, 4, "fall")], "b.mp4": [(1.5, 4, "fall")]}
    assert rows(sheets / "three-decimals.csv") == {"a.mp4": [(1.234, 2.345, "fall")]}
    assert list(rows(sheets / "total-row.csv")) == ["first.mp4", "third.mp4"]
    assert {row[2] for each in rows(sheets / "letter-case.csv").values() for row in each} == {"Fall"}
    first = read_annotations(sheets / "other-headings.csv").videos["video_validation_0000190"]
    assert (first.labels, first.subset) == (["CricketBowling", "CricketShot"], "testing")
    messages = {"length-column": "length=Länge", "decimal-commas-unquoted": "row 3", "duration-zero": "row 2"}
    for name, message in (messages | {"spanish": "--columns"}).items():
        with pytest.raises(AbnError, match=message):
            read_annotations(sheets / f"{name}.csv")
    assert read_annotations(sheets / "length-column.csv", Hints("length=Länge")).videos["a.mp4"].segments.tolist() == [
        [1.5, 5.5]
    ]
    assert read_annotations(sheets / "spanish.csv", Hints("subset=conjunto")).videos["a.mp4"].subset == "training"
    assert {path.name: read_words(path) for path in (shared / "cases/words").iterdir()} == {
        "heading.csv": ["fall", "sit"],
        "list.json": ["fall", "sit down"],
        "one-line.txt": ["fall", "sit down", "drink"],
        "two-columns.csv": ["fall", "sit"],
    }
