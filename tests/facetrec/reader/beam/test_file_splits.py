import gzip
import json
import random
from pathlib import Path

import apache_beam as beam
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from upath import UPath

from facetrec import Config, InputError
from facetrec.components.ingest.example_gen import generate_examples
from facetrec.config.sources import ReviewSource
from facetrec.reader.beam import file_splits
from facetrec.reader.beam.options import build_beam_options, unwrap_input_errors
from facetrec.reader.files import limits
from facetrec.reader.formats import parquet
from facetrec.reader.parsing.converter import read_file
from facetrec.schema.columns import EVENTS, REVIEWS
from tests.support.table_files import encode_csv, encode_parquet

TIMESTAMP = 1_600_000_000
REVIEW_TEXTS = ["fine", "a, b", 'say "no"', "one\ntwo", "\n\nlate\n", 'end"\n', "très 好", ""]
MALFORMED_LINES = [
    f'u,i,5,{TIMESTAMP},"open',
    f'u,i,5,{TIMESTAMP},shut"',
    "total,,,,",
    "",
    "u,i",
    "{",
    f"\ufeffu,i,4,{TIMESTAMP},x",
]
REVIEW_COUNTS = {"csv": 90, "jsonl": 40, "parquet": 90}


@pytest.fixture(scope="module", autouse=True)
def small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "MAX_LINE_CHARS", 400)
        patch.setattr(parquet, "MAX_BLOCK_ROWS", 8)
        patch.setattr(file_splits, "MIN_BLOCKS_PER_SPLIT", 2)
        yield


def generate_reviews(rng, count):
    """Return records, of which about one in seven has an unreadable rating."""
    return [
        {
            "user": f"u{rng.randrange(20)}",
            "item": f"i{index}",
            "rating": rng.choice("123455?"),
            "timestamp": str(TIMESTAMP + index),
            "review": rng.choice(REVIEW_TEXTS),
        }
        for index in range(count)
    ]


def encode_reviews(records, format_name, rng, malformed_line_count=0):
    """Encode records with a random row group size or line ending."""
    if format_name == "parquet":
        return encode_parquet(records, row_group_size=rng.choice([3, 8, 21, 999]))
    if format_name == "jsonl":
        lines = [json.dumps(record | {f"rare{rng.randrange(99)}": 1}, ensure_ascii=False) for record in records]
    else:
        lines = encode_csv(records, lineterminator="\n").decode().split("\n")
    for _ in range(malformed_line_count):
        lines.insert(rng.randrange(2, len(lines)), rng.choice(MALFORMED_LINES))
    return rng.choice(["\n", "\r\n"]).join(lines).encode()


def encode_lines(lines, header="user,item,behavior,timestamp"):
    return "\n".join([header, *lines]).encode()


def collect_batches(batches):
    """Return the rows and the rejects of all the batches, as lists of dicts."""
    rows = []
    rejects = []
    for batch in batches:
        rows += batch.rows.to_pylist()
        rejects += batch.rejects.to_pylist()
    return rows, rejects


def read_sequentially_and_in_splits(directory, content, table=REVIEWS):
    """Return the result or error message of a sequential read, and the splits' result or None if inconsistent."""
    file = UPath(directory / "data")
    file.write_bytes(content)
    source = ReviewSource(path=str(file))
    try:
        sequential_result = collect_batches(read_file(file, source, table))
    except InputError as error:
        sequential_result = str(error)

    splits = file_splits.split_file(file, source)
    assert len(splits) > 2
    batches_by_split = {}
    all_bounds = []
    for split in reversed(splits):
        *batches_by_split[split], bounds = file_splits.read_split(split, source, table)
        all_bounds.append(bounds)
    line_offsets = file_splits.compute_line_offsets(all_bounds)
    if not line_offsets:
        return sequential_result, None
    return sequential_result, collect_batches(
        file_splits.shift_line_numbers(batch, line_offset)
        for split, line_offset in line_offsets.items()
        for batch in batches_by_split[split]
    )


@pytest.mark.parametrize("format_name", ["csv", "jsonl", "parquet"])
@settings(max_examples=10)
@given(seed=st.integers(0, 10**6))
def test_splits_give_the_rows_and_rejects_of_a_sequential_read(tmp_path_factory, format_name, seed):
    rng = random.Random(seed)
    records = generate_reviews(rng, REVIEW_COUNTS[format_name])
    content = encode_reviews(records, format_name, rng)
    sequential_result, split_result = read_sequentially_and_in_splits(tmp_path_factory.mktemp("splits"), content)
    assert split_result == sequential_result
    rows, _ = split_result
    expected = [(record["item"], record["review"].strip()) for record in records if record["rating"] != "?"]
    assert [(row["item"], row["review"]) for row in rows] == expected


@pytest.mark.parametrize("format_name", ["csv", "jsonl"])
@settings(max_examples=15)
@given(seed=st.integers(0, 10**6))
def test_splits_of_a_malformed_file_match_a_sequential_read_or_are_discarded(tmp_path_factory, format_name, seed):
    rng = random.Random(seed)
    records = generate_reviews(rng, REVIEW_COUNTS[format_name])
    content = encode_reviews(records, format_name, rng, malformed_line_count=5)
    sequential_result, split_result = read_sequentially_and_in_splits(tmp_path_factory.mktemp("splits"), content)
    assert split_result in (sequential_result, None)


def test_order_lines_inherit_across_splits(tmp_path):
    lines = [
        f"o{index // 7},i{index},buy," + ("," if index % 7 else f"u{index},{TIMESTAMP + index}") for index in range(200)
    ]
    content = encode_lines(lines, header="order,item,behavior,user,timestamp")
    sequential_result, split_result = read_sequentially_and_in_splits(tmp_path, content, EVENTS)
    assert split_result == sequential_result
    rows, _ = split_result
    assert [row["user"] for row in rows] == [f"u{index - index % 7}" for index in range(200)]


LONG_ORDER_CONTENT = encode_lines(
    [f"u,i,buy,{TIMESTAMP},o1"] * 30
    + [f"v,j,buy,{TIMESTAMP + 1},o2"]
    + [f",i{index},buy,,o2" for index in range(200)]
    + [f"w{index % 40},i{index % 9},buy,{TIMESTAMP + 999 * index},x{index}" for index in range(150)],
    header="user,item,behavior,timestamp,order",
)
MIXED_ORDER_DATES = ["5 May 2020"] * 30 + ["25/03/2020"] + ["5 May 2020"] * 90 + ["03/25/2020"] * 39
EVENT = {"user": "u", "item": "i", "behavior": "buy", "timestamp": TIMESTAMP}


@pytest.mark.parametrize(
    "content",
    [
        LONG_ORDER_CONTENT,
        encode_lines(f"u,i{index},buy,{date}" for index, date in enumerate(MIXED_ORDER_DATES)),
        encode_lines(map(json.dumps, [EVENT] * 8 + [EVENT | {"session": "s"}] + [EVENT] * 41), header=""),
    ],
    ids=["inherited user", "order of day and month", "late key"],
)
def test_splits_are_discarded_if_one_lacks_state_from_a_distant_block(tmp_path, content):
    (sequential_rows, _), split_result = read_sequentially_and_in_splits(tmp_path, content, EVENTS)
    assert sequential_rows
    assert split_result is None


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (gzip.compress(LONG_ORDER_CONTENT, 0), None),
        (LONG_ORDER_CONTENT.decode().encode("utf-16"), "utf-16"),
        (LONG_ORDER_CONTENT.replace(b"\n", b"\r"), None),
        (json.dumps([EVENT] * 99, indent=1).encode(), None),
        (LONG_ORDER_CONTENT[:1500], None),
    ],
    ids=["compressed", "utf-16", "no line feeds", "json array", "small"],
)
def test_small_or_unseekable_files_are_not_split(tmp_path, content, encoding):
    (tmp_path / "data").write_bytes(content)
    assert not file_splits.split_file(UPath(tmp_path / "data"), ReviewSource(path="data", encoding=encoding))


def test_two_workers_give_the_same_examples_and_errors_as_one(tmp_path, monkeypatch):
    lines = [
        f"u{index % 40},i{index % 11},buy,{TIMESTAMP + 777 * index if index % 13 else 'never'}"
        for index in range(1, 120)
    ]
    input_directory = tmp_path / "input"
    input_directory.mkdir()
    (input_directory / "a.csv").write_bytes(encode_lines(lines))
    (input_directory / "b.csv").write_bytes(LONG_ORDER_CONTENT)
    (input_directory / "c.csv").write_bytes(encode_lines(lines[:15]))

    split_file_names = set()
    read_split = file_splits.read_split

    def record_split(split, *arguments):
        split_file_names.add(Path(split.file).name)
        return read_split(split, *arguments)

    monkeypatch.setattr(file_splits, "read_split", record_split)

    def ingest_events(root_name, worker_count):
        root = tmp_path / root_name
        events = {"path": str(input_directory), "target": "buy", "max_rejected": 0.2}
        config = Config(root=str(root), events=events, beam=[f"--direct_num_workers={worker_count}"])
        with unwrap_input_errors():
            generate_examples(beam.Pipeline(argv=build_beam_options(config)), config, "maint", config.root)
        return {file.relative_to(root): file.read_bytes() for file in root.rglob("*.*")}

    expected_files = ingest_events("sequential", worker_count=1)
    assert not split_file_names
    assert any(file.name == "events.csv" for file in expected_files)
    assert ingest_events("parallel", worker_count=2) == expected_files
    assert split_file_names == {"a.csv", "b.csv"}

    (input_directory / "a.csv").write_bytes(encode_lines([*lines[:100], 'u,i,buy,"1', *lines]))
    with pytest.raises(InputError, match=r"^Can't read .*a.csv: a quote on line 102 is not closed.*to false\.$"):
        ingest_events("failing", worker_count=2)
