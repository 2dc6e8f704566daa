"""Encoders from records (dicts with the same keys) to the bytes of each file format that the reader supports."""

import csv
import io
import json
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq


def encode_csv(records, **dialect):
    stream = io.StringIO()
    writer = csv.DictWriter(stream, list(records[0]), **dialect)
    writer.writeheader()
    writer.writerows(records)
    return stream.getvalue().encode()


def encode_jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def encode_parquet(records, **options):
    """`records` may also be a dict of columns."""
    table = pa.table(records) if isinstance(records, dict) else pa.Table.from_pylist(records)
    stream = io.BytesIO()
    pq.write_table(table, stream, **options)
    return stream.getvalue()


def encode_workbook(**rows_by_sheet):
    workbook = openpyxl.Workbook()
    for title, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet.iter_rows() for cell in row if isinstance(cell.value, str)):
            cell.data_type = "s"  # or a string such as "=1" would be a formula
    return save_workbook(workbook)


def save_workbook(workbook):
    stream = io.BytesIO()
    workbook.save(stream)
    return stream.getvalue()


def encode_zip(content_by_name):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in content_by_name.items():
            archive.writestr(name, content)
    return stream.getvalue()
