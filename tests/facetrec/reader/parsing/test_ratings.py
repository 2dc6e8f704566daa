import pytest

from facetrec.errors import InputError
from facetrec.schema.columns import REVIEWS
from tests.support.table_files import encode_csv


@pytest.mark.parametrize(
    ("ratings", "scale", "rejected_ratings"),
    [
        ([1, 3, 5] * 5 + [55, 0, 0.5] + [4] * 5, None, [55, 0]),
        ([1, 6, 10] * 5 + [55], None, [55]),
        ([0, 1, 3, 5], None, []),
        ([0, 0, 3, 5], (0, 5), []),
        ([0.5, 1, 5, 6], (1, 5), [0.5, 6]),
    ],
)
def test_ratings_outside_the_given_or_inferred_scale_are_rejected(read_content, ratings, scale, rejected_ratings):
    content = encode_csv([{"user": "u", "item": "a", "rating": rating} for rating in ratings])
    rows, rejects = read_content(content, REVIEWS, scale=scale)
    assert [row[2] for row in rows] == [rating for rating in ratings if rating not in rejected_ratings]
    assert [reason for _, reason in rejects] == ["rating off the scale"] * len(rejected_ratings)


@pytest.mark.parametrize("words", [("true", "FALSE"), ("Yes", "no"), ("Recommended", "Not Recommended"), ("1", "0")])
def test_binary_ratings_are_one_and_zero(read_content, words):
    rows, _ = read_content("user,item,recommend\n" + "".join(f"u,{word},{word}\n" for word in words), REVIEWS)
    assert [row[2] for row in rows] == [1, 0]


def test_ambiguous_zero_requires_the_missing_or_scale_option(read_content):
    content = "user,item,rating\n" + "".join(f"u,{item},{rating}\n" for item, rating in enumerate([0, "0.0", 8, 9]))
    with pytest.raises(InputError, match=r"does it mean not rated\?") as raised:
        read_content(content, REVIEWS)
    assert raised.value.config_keys == ("missing", "scale")

    rows, rejects = read_content(content, REVIEWS, missing={"rating": [0]})
    assert [row[2] for row in rows] == [8, 9]
    assert rejects == [(2, "not rated"), (3, "not rated")]
