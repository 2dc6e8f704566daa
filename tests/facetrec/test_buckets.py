import subprocess
import sys

import pytest
from upath import UPath

import facetrec.buckets  # noqa: F401
from tests.support.environment import get_clean_environment


def test_listing_cache_is_disabled():
    for path in (UPath("s3://bucket/runs"), UPath("gs://bucket/runs", token="anon")):
        path.fs.dircache["bucket/runs"] = []
        assert "bucket/runs" not in path.fs.dircache


@pytest.mark.parametrize("command_name", ["refresh", "check"])
def test_missing_s3_extra_is_named_in_the_error(tmp_path, command_name):
    (tmp_path / "facetrec.yaml").write_text("root: s3://b/runs\nevents: {path: s3://b/events.csv, target: buy}\n")
    program = "import sys; sys.modules['s3fs'] = None; from facetrec.cli import main; main()"
    command = [sys.executable, "-c", program, command_name, "facetrec.yaml"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=get_clean_environment())
    assert process.returncode == 2, process.stderr
    assert process.stderr.endswith("needs the `s3` extra: install facetrec[s3].\n")
