"""`facetrec tune` and `facetrec experiment` on the demo's events."""

import pandas as pd
import pytest

from facetrec import Config
from tests.support.environment import get_clean_environment


@pytest.fixture
def config_file(shop, tmp_path):
    file = tmp_path / "facetrec.yaml"
    file.write_text(f"events: {{path: {shop.directory}/events.csv, target: buy}}\nmaint: {{epochs: 1, width: 16}}\n")
    return file


def test_tune_writes_the_trial_with_the_lowest_validation_loss(cli, config_file):
    process = cli("tune", config_file, "--trials", 2, env=get_clean_environment())
    assert process.returncode == 0, process.stderr
    # Each is (the hyperparameters as text, the loss).
    trials = [line.split(": validation loss ") for line in process.stderr.splitlines() if ": validation loss " in line]
    assert len(trials) == 2
    assert "'width': 16" in trials[0][0]
    best_values_text, _ = min(trials, key=lambda trial: float(trial[1]))
    settings = Config.load(config_file.with_suffix(".tuned.yaml")).maint
    assert all(f"{key!r}: {getattr(settings, key)}" in best_values_text for key in settings.SEARCH_SPACE)
    assert settings.epochs == 1


def test_experiment_writes_tables_and_plots(cli, config_file, tmp_path):
    output_directory = tmp_path / "out"
    options = ["--study", "removals", "--seeds", 2, "--output", output_directory]
    process = cli("experiment", config_file, *options, env=get_clean_environment())
    assert process.returncode == 0, process.stderr
    results = pd.read_csv(output_directory / "results.csv").query("question == 'Sampled'")
    means = results.pivot(index="variant", columns="metric", values="mean")
    assert set(means.index) == {"paper", "no cart", "no view"}
    assert ((means["HR@2"] < means["HR@6"]) & (means["HR@6"] < means["HR@10"])).all()
    assert (results["deviation"] > 0).all()
    assert results.query("variant != 'paper'")["p"].between(0, 1).all()
    assert "| no cart |" in (output_directory / "results.md").read_text(encoding="utf-8")
    assert (output_directory / "removals.png").read_bytes().startswith(b"\x89PNG")
