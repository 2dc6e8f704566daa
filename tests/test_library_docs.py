"""The examples of docs/library.md, each run as a script in a clean environment."""

import re
import subprocess
import sys

import yaml

from facetrec import demo
from tests.support.docs import extract_code_blocks
from tests.support.environment import get_clean_environment

MAINT_EXAMPLE, MAMF_EXAMPLE, PIPELINE_EXAMPLE = extract_code_blocks("library.md", "python")


def run_script(source, directory):
    """Run `source` in `directory`, and return the lines that it printed."""
    (directory / "example.py").write_text(source)
    command = [sys.executable, "example.py"]
    process = subprocess.run(command, cwd=directory, env=get_clean_environment(), capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-4000:]
    return process.stdout.strip().splitlines()


def test_maint_example_learns_the_planted_pattern(tmp_path):
    hit_rate_line, top_items_line = run_script(MAINT_EXAMPLE, tmp_path)
    assert float(re.findall(r"\d+\.\d+", hit_rate_line)[0]) > 0.7
    assert "9" in top_items_line.partition(":")[2].split()


def test_mamf_example_beats_the_mean_rating(tmp_path):
    model_mse, mean_rating_mse = map(float, re.findall(r"\d+\.\d+", run_script(MAMF_EXAMPLE, tmp_path)[-1]))
    assert model_mse < mean_rating_mse / 4


def test_pipeline_example_runs_the_custom_component(tmp_path):
    events = demo.generate_tables(user_count=300, item_count=60, day_count=20, seed=0)["events"]
    events.to_csv(tmp_path / "events.csv", index=False)
    settings = {"events": {"path": "events.csv", "target": "buy"}, "maint": {"preset": "paper", "epochs": 1}}
    (tmp_path / "facetrec.yaml").write_text(yaml.dump(settings))

    byte_count = int(run_script(PIPELINE_EXAMPLE, tmp_path)[-1])
    [refit_directory] = tmp_path.glob("runs/artifacts/maint_Refit/model/*")
    assert byte_count == sum(file.stat().st_size for file in refit_directory.rglob("*") if file.is_file()) > 0
    assert (tmp_path / "runs/serving/maint/1/saved_model.pb").exists()
