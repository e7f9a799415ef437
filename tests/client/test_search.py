"""Searching extracted features."""

import csv
import io
import json
import shutil

import pytest

from abn_client import FeatureError, UsageError
from abn_core.formats.features import FeatureSource, read_header, write_features
from support.helpers import assert_same_proposals, run


@pytest.fixture(scope="module")
def library(model, dataset, tmp_path_factory):
    return model.extract(dataset / "videos", tmp_path_factory.mktemp("library"))


@pytest.mark.parametrize("query", ["a slide", "a person sits down"])
def test_features_give_what_their_videos_give(query, model, dataset, library):
    from_videos = {each.name: each for each in model.search(dataset / "videos", query, top_k=5)}
    found = model.search(library, query, top_k=5)
    assert [each.name for each in found] == list(from_videos)
    for each in found:
        assert_same_proposals(each, from_videos[each.name])


def test_people_get_one_ranking_of_the_whole_library(repository, library):
    def listed(output_format):
        options = ("--repository", repository, "--query", "a slide", "--top-k", 4, "--format", output_format)
        return run("abn-client", "infer", library, *options).stdout

    rows = [(row["score"], name) for name, each in json.loads(listed("json"))["results"].items() for row in each]
    best = [name for _, name in sorted(rows, key=lambda row: -row[0])[:4]]
    assert [row["video"] for row in csv.DictReader(io.StringIO(listed("csv")))] == best
    assert [line.split()[-1] for line in listed("table").splitlines()[2:6]] == best


def test_features_without_proposals_can_be_searched_too(model, features):
    assert all(each.proposals for each in model.search(features, "a person falls"))


def test_what_cannot_be_searched_is_refused_with_the_cause(model, library, tmp_path):
    with pytest.raises(UsageError, match="Give a `query`"):
        model.infer(library / "video1.safetensors")
    path = shutil.copytree(library, tmp_path / "library") / "video1.safetensors"
    header = read_header(path)
    write_features(path, FeatureSource(path).read(), header.changed(extractor={"backbone": {"weights": "other"}}))
    with pytest.raises(FeatureError, match="has no embeddings from"):
        model.infer(path, query="a slide")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(FeatureError, match="cut short"):
        model.infer(path, query="a slide")


def test_a_search_lists_each_files_events_and_a_few_near_misses(model, library):
    whole = {each.name: each for each in model.search(library, "a slide", top_k=100)}
    for each in model.search(library, "a slide"):
        assert each.events == whole[each.name].events
        assert len(each.proposals) == max(5, len(each.events)) < len(whole[each.name].proposals)
