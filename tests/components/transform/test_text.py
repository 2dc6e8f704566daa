import gzip
import json
import re

import pytest
import Stemmer
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from facetrec.components.transform.stemmer import stem_words
from facetrec.components.transform.text import extract_stems

PORTER = Stemmer.Stemmer("porter")
SUFFIXES = (
    "s ss sses ies eed ed ing at bl iz y tional enci anci abli entli eli izer ization ational ation ator alli alism "
    "aliti fulness ousli ousness iveness iviti biliti alize icate iciti ical ative ful ness al ance ence er ic able "
    "ible ant ement ment ent sion tion ion ou ism ate iti ous ive ize e ll tt zz"
)


def find_stem_mismatches(words):
    """Return the stem of each word on which `stem_words` differs from PyStemmer."""
    stems = map(bytes.decode, stem_words(tf.constant(words)).numpy())
    return {word: stem for word, stem in zip(words, stems, strict=True) if stem != PORTER.stemWord(word)}


def test_stemmer_matches_pystemmer_on_amazon_reviews(shared):
    files = [*shared.glob("data/amazon*/*_5.json.gz"), *shared.glob("data/formats/amazon*_reviews.json*")]
    words = set()
    for file in files:
        open_file = gzip.open if file.suffix == ".gz" else open
        with open_file(file, "rt", encoding="utf-8") as lines:
            for review in map(json.loads, lines):
                text = " ".join(review.get(key) or "" for key in ("reviewText", "summary", "text", "title")).lower()
                text_without_apostrophes = text.replace("'", "")
                words.update(re.findall(r"[^\W\d_]+", f"{text} {text_without_apostrophes}"))
    assert len(files) == 5
    assert len(words) > 20_000
    assert not find_stem_mismatches(sorted(words))


@given(st.text("aeiyybltswxé", max_size=6), st.sampled_from(["", *SUFFIXES.split()]))
def test_stemmer_matches_pystemmer_on_generated_words(prefix, inner_suffix):
    assert not find_stem_mismatches([prefix + inner_suffix + suffix for suffix in SUFFIXES.split()])


@pytest.mark.parametrize(
    ("cleaning", "text", "expected"),
    [
        ("default", "The <b>STRINGS</b> broke,again &amp; again: 10/10!", "string broke again again"),
        ("default", "It doesn’t work and I can't say no", "doe not work not sai no"),
        ("default", "<style>p {color: red}</style>isn&#39;t 3 < 4 but 5 > 4", "not but"),
        ("default", "ОТЛИЧНО, très bon; बहुत अच्छा ❤️", "отлично trè bon बहुत अच्छा"),
        ("default", "不好用\u00a0ok\nfine", "不 好 用 ok fine"),
        ("default", "123 ... the", ""),
        ("default", b"caf\xe9 good", "caf good"),
        ("paper", "It doesn't work, но very well", "work well"),
    ],
)
def test_extract_stems_applies_cleaning_preset(cleaning, text, expected):
    stems = extract_stems(tf.constant(["", text, "cables"]), cleaning).to_list()
    assert [b" ".join(text_stems).decode() for text_stems in stems] == ["", expected, "cabl"]
