"""These tests lower the chunk size. tests/deploy/test_long_texts.py exceeds Arrow's real limit."""

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from upath import UPath

from facetrec.components.ingest import records
from facetrec.config.sources import Source
from facetrec.reader.tables import large_strings
from facetrec.reader.tables.catalogue import read_items
from facetrec.schema.columns import EVENTS

TEXT_BY_ITEM = {f"i{index * 7 % 50:02}": f"{index}é" * (index % 9 * 5) for index in range(50)}
# The templates of each layout's header, and of an item's lines.
LAYOUTS = {
    "one row per item": ("item,{column}", "{item},{text}"),
    "duplicates": ("item,{column}", "{item},{text}\n{item},"),
    "dated": ("item,{column},updated", "{item},{text},2021-01-01\n{item},{text}{text},2020-01-01"),
    "properties": ("item,property,value,timestamp", "{item},{column},{text},1600000000"),
}


def measure_max_chunk_bytes(strings):
    return max(pc.sum(pc.binary_length(chunk), min_count=0).as_py() for chunk in strings.chunks)


@pytest.mark.parametrize("column", ["description", "category"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_catalogue_text_stays_chunked_when_read_and_stored(tmp_path, monkeypatch, layout, column):
    monkeypatch.setattr(large_strings, "CHUNK_BYTES", 500)
    header_template, item_template = LAYOUTS[layout]
    lines = [item_template.format(item=item, text=text, column=column) for item, text in TEXT_BY_ITEM.items()]
    (tmp_path / "items.csv").write_text("\n".join([header_template.format(column=column), *lines]))
    items = read_items(Source(path=str(tmp_path / "items.csv"))).rows

    counted_items = items.append_column(records.COUNT, pa.array(range(len(items))))
    pq.write_table(records.make_item_records(counted_items, EVENTS), tmp_path / "stored", row_group_size=7)
    stored_items = records.decode_catalogue(records.read_records(UPath(tmp_path / "stored")))
    for rows in (items, stored_items):
        pairs = list(zip(rows["item"].to_pylist(), rows[column].to_pylist(), strict=True))
        assert pairs == sorted(TEXT_BY_ITEM.items())
        assert measure_max_chunk_bytes(rows[column]) < 1000
