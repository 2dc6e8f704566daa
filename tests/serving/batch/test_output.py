import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from facetrec.serving.batch.output import OutputWriter

ROWS = pa.table({"user": ["007"]})


@pytest.mark.parametrize("output_name", ["out.parquet", "parts"])
def test_output_works_without_a_local_file_system(output_name):
    output = OutputWriter(f"memory://{output_name}-bucket/{output_name}", ROWS.schema)
    with output.open():
        output.write_part("0", ROWS)
        assert not output.path.exists()
    assert pq.read_table(output.path.path, filesystem=output.path.fs) == ROWS
    assert output.path.fs.find(output.path.parent.path) == output.path.fs.find(output.path.path)


def test_killed_or_repeated_task_adds_its_rows_once(tmp_path, monkeypatch):
    output_directory = tmp_path / "recommendations"
    output = OutputWriter(str(output_directory), ROWS.schema)

    def write_partially_and_exit(file, _table):
        file.write_bytes(b"PAR1")
        os.link(file, f"{file}-leftover")  # the link survives the cleanup, which a killed process wouldn't run
        raise SystemExit

    with output.open():
        output.write_part("0", ROWS)
        output.write_part("0", ROWS)
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr("facetrec.serving.batch.output.write_table", write_partially_and_exit)
            output.write_part("0", ROWS)
    assert pq.read_table(output_directory) == ROWS
    assert sorted(os.listdir(output_directory)) == ["_SUCCESS", "part-.parquet", "part-0.parquet"]
