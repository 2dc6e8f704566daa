"""Detecting each published format, from synthetic lines in its layout."""

import pytest

from facetrec.schema.columns import EVENTS, ITEMS, REVIEWS

TIMESTAMP = 1_418_155_200
PUBLISHED_SAMPLES = {
    "Amazon 2014 and 2018 reviews": (
        f'{{"overall": 4.0, "reviewTime": "12 9, 2014", "reviewerID": "A1", "asin": "007", "reviewText": '
        f'"&#34;Fine&#34;", "summary": "Four Stars", "unixReviewTime": {TIMESTAMP}}}',
        REVIEWS,
        ("A1", "007", 4, TIMESTAMP, '"Fine"'),
    ),
    "Amazon 2023 reviews": (
        f'{{"rating": 4.0, "title": "t", "text": "a<br />b", "asin": "B1", "parent_asin": "P1", "user_id": "A1", '
        f'"timestamp": {TIMESTAMP}123}}',
        REVIEWS,
        ("A1", "P1", 4, TIMESTAMP, "a b"),
    ),
    "Amazon 2014 metadata": (
        "{'asin': '007', 'title': \"Kid's mug\", 'related': {'also': ['B']}, 'categories': [['A', 'B'], ['C']]}",
        ITEMS,
        ("007", "Kid's mug", "", "A|B", "", True, ""),
    ),
    "Amazon 2018 metadata": (
        '{"category": ["A", "B &amp; C"], "description": ["<p>One", "two", ""], "title": "<span class=\\"a\\"", '
        '"brand": "Acme", "main_cat": "A", "asin": "B1"}',
        ITEMS,
        ("B1", "", "One two", "A|B & C", "Acme", True, ""),
    ),
    "Amazon 2023 metadata": (
        '{"main_category": "A", "title": "Mug", "average_rating": 4.1, "features": ["Tall"], "description": ["Blue"], '
        '"store": "Acme", "categories": ["B", "C"], "parent_asin": "P1"}',
        ITEMS,
        ("P1", "Mug", "Blue Tall", "A|B|C", "Acme", True, ""),
    ),
    "Retailrocket": (
        f"timestamp,visitorid,event,itemid,transactionid\n{TIMESTAMP}117,1,view,2,",
        EVENTS,
        ("1", "2", "view", TIMESTAMP, ""),
    ),
    "Taobao": (f"1,2,3,pv,{TIMESTAMP}", EVENTS, ("1", "2", "pv", TIMESTAMP, "3")),
    "Tianchi": (
        "user_id,item_id,behavior_type,user_geohash,item_category,time\n1,2,4,,3,2014-12-09 20",
        EVENTS,
        ("1", "2", "buy", TIMESTAMP, "3"),
    ),
    "MovieLens 100K": ("1\t2\t3\t880000000", REVIEWS, ("1", "2", 3, 880_000_000, "")),
    "MovieLens 100K films": (
        ("1|Été, L' (1995)|01-Jan-1995||url|0|1" + "|0" * 16 + "|1").encode("latin-1"),
        ITEMS,
        ("1", "Été, L' (1995)", "", "Action|Western", "", True, ""),
    ),
    "MovieLens 1M": ("1::2::5::970000000", EVENTS, ("1", "2", "5", 970_000_000, "")),
    "MovieLens 1M films": (
        '1::"Été": 2 (1995)::Drama|War'.encode("latin-1"),
        ITEMS,
        ("1", '"Été": 2 (1995)', "", "Drama|War", "", True, ""),
    ),
    "MovieLens latest": (
        f"userId,movieId,rating,timestamp\n1,2,0.5,{TIMESTAMP}",
        REVIEWS,
        ("1", "2", 0.5, TIMESTAMP, ""),
    ),
    "MovieLens latest films": (
        'movieId,title,genres\n1,"Mug, The (1995)",Drama|War',
        ITEMS,
        ("1", "Mug, The (1995)", "", "Drama|War", "", True, ""),
    ),
}


@pytest.mark.parametrize("format_name", PUBLISHED_SAMPLES)
def test_published_format_is_read_without_options(read_content, format_name):
    content, table, expected_row = PUBLISHED_SAMPLES[format_name]
    assert read_content(content, table) == ([expected_row], [])
