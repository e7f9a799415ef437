"""Lists of labels."""

import numpy as np
import pytest

from abn_core.errors import AbnError, UsageError
from abn_core.formats.words import given_labels, tokenize
from support.helpers import saved


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "# mine\nfall\n\nsit down\n"),
        ("a.txt", "fall, sit down\n"),
        ("a.txt", "label\tcount\nfall\t3\nsit down\t4\n"),
        ("a.csv", "Activity\nfall\nsit down\n"),
        ("a.csv", "Count;Label\n3;fall\n4;sit down\n"),
        ("a.json", '["fall", "sit down"]'),
    ],
)
def test_lists_of_labels_as_people_write_them(name, text, tmp_path):
    assert given_labels(str(saved(tmp_path, text, name))) == given_labels("fall, sit down") == ["fall", "sit down"]


def test_doubtful_lists_of_labels_name_the_cause(tmp_path):
    for missing in ("labels.txt", "labels.tx", "data/labels", "a,b.csv", tmp_path / "labels"):
        with pytest.raises(UsageError, match="does not exist"):
            given_labels(missing)
    assert given_labels("sit/stand,walk") == ["sit/stand", "walk"]
    with pytest.raises(AbnError, match="row 1: more than one column"):
        given_labels(saved(tmp_path, "fall;3\nsit;4\n"))


def test_a_label_may_be_as_long_as_the_stated_limit(pretrained):
    tokenizer = (pretrained / "xclip/tokenizer.json").read_bytes()
    assert np.count_nonzero(tokenize(tokenizer, ["9" * 30], in_sentence=True)) == 32
    with pytest.raises(UsageError, match="longer than 30 tokens"):
        tokenize(tokenizer, ["9" * 31], in_sentence=True)
