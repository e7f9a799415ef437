"""What `infer` writes for a labelling tool, that tool's own library accepts, and training reads back."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from abn_client.findings import Findings, Proposal
from abn_client.outputs.label_studio import labelling_config, save_labelling_config
from abn_client.outputs.listing import Listing
from abn_client.outputs.rendering import FORMATS
from abn_client.outputs.result_page import followed
from abn_core.formats.annotations import read_annotations
from abn_core.formats.words import tidy

WORDS = st.text(" ='\"-@#,;<>&/é漢x1", min_size=1, max_size=8).map(tidy).filter(bool) | st.just("Total")
SEGMENTS = st.lists(st.tuples(st.floats(0, 5000), st.floats(0.3, 60), WORDS), max_size=5)


def listing(key, rate, segments, score=0.9):
    proposals = [Proposal(start, start + length, score, label) for start, length, label in segments]
    result = Findings(Path("videos/a b.mp4"), 6000, proposals, 0.5, "f", frames_per_second=rate)
    return Listing(key, result, proposals)


@pytest.mark.parametrize(("name", "suffix"), [("csv", "csv"), ("label-studio", "json"), ("eaf", "eaf")])
@given(
    videos=st.dictionaries(WORDS, SEGMENTS, min_size=1, max_size=3), rate=st.sampled_from([5, 25, 30000 / 1001, 240])
)
def test_what_is_written_is_read_back_to_the_frame(name, suffix, videos, rate, tmp_path_factory):
    folder, listings = tmp_path_factory.mktemp("written"), [listing(key, rate, each) for key, each in videos.items()]
    for number, some in enumerate([[each] for each in listings] if FORMATS[name].is_per_video else [listings]):
        (folder / f"{number}.{suffix}").write_bytes(FORMATS[name].content(some))
    found = read_annotations(folder).videos
    assert found.keys() == videos.keys()
    for key, segments in videos.items():
        left = list(zip(found[key].segments, found[key].labels, strict=True))
        assert len(left) == len(segments)
        for start, length, label in segments:
            assert any(
                label == other and np.abs(span - (start, start + length)).max() < 0.51 / rate for span, other in left
            )


def test_label_studios_own_library_accepts_the_tasks_and_the_least_certain_come_first():
    from label_studio_sdk.label_interface import LabelInterface

    listings = [
        listing("sure", 25, [(0, 0.4, "a & <b>")], 0.99),
        listing("calm", 25, []),
        listing("unsure", 30, [(1, 2, "c")], 0.6),
    ]
    interface, tasks = LabelInterface(labelling_config(listings)), json.loads(FORMATS["label-studio"].render(listings))
    interface.validate()
    assert [task["data"]["video_name"] for task in tasks] == ["unsure", "sure", "calm"]
    assert tasks[1]["predictions"][0]["result"][0]["value"]["ranges"] == [{"start": 1, "end": 10}]
    assert tasks[0]["data"]["video"] == "/data/local-files/?d=videos/a%20b.mp4"
    assert all(
        interface.validate_task({"data": task["data"]}) and interface.validate_prediction(task["predictions"][0])
        for task in tasks
    )
    tasks[0]["predictions"][0]["result"][0]["value"]["timelinelabels"] = ["unknown"]
    assert not interface.validate_prediction(tasks[0]["predictions"][0])


def test_an_edited_labelling_config_is_kept(tmp_path):
    config = tmp_path / "tasks.config.xml"
    for label in ("first", "second"):
        save_labelling_config([listing("a", 25, [(0, 1, label)])], tmp_path / "tasks.json")
        assert label in config.read_text()
    config.write_text(edited := config.read_text().replace('"second"', '"second" hotkey="s"'))
    save_labelling_config([listing("a", 25, [(0, 1, "third")])], tmp_path / "tasks.json")
    assert config.read_text() == edited


def test_pympi_opens_the_elan_file_and_no_tier_overlaps_itself(tmp_path):
    from pympi import Eaf

    (tmp_path / "a.eaf").write_bytes(
        FORMATS["eaf"].content([listing("a", 25, [(1, 2, "x"), (2.5, 2, "x"), (1, 2, "y\x1b")])])
    )
    document = Eaf(tmp_path / "a.eaf", suppress_version_warning=True)
    assert {tier: document.get_annotation_data_for_tier(tier) for tier in document.get_tier_names()} == {
        "x": [(1000, 3000, "x")],
        "x (overlap 1)": [(2500, 4500, "x")],
        "y\\x1b": [(1000, 3000, "y\\x1b")],
    }


def test_boxes_follow_each_person_between_detections_also_when_they_swap_slots():
    walker, sitter, nobody = np.array([0.1, 0.1, 0.3, 0.9]), np.array([0.7, 0.5, 0.9, 0.9]), np.zeros(4)
    keys = np.array([[walker, sitter], [sitter, walker + np.array([0.2, 0, 0.2, 0])], [sitter, nobody]])
    boxes = followed(keys.repeat(4, axis=0), 4)
    np.testing.assert_allclose([*boxes[2:4, 0, 0], *boxes[4:6, 1, 0]], [0.125, 0.175, 0.225, 0.275])
    np.testing.assert_allclose([*boxes[:4, 1], *boxes[4:, 0]], [sitter] * 12)
    assert not boxes[8:, 1].any()
