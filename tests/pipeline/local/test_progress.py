import logging

import pytest
from absl import logging as tfx_logging

from facetrec.pipeline.local.progress import show_progress

PROGRESS_LOGGER = logging.getLogger("facetrec.progress")


@pytest.fixture(autouse=True)
def detect_terminal_from_the_stream(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


def log_training_step():
    tfx_logging.info("Component maint_Trainer is running.")
    for epoch in (1, 2):
        PROGRESS_LOGGER.info("epoch %d", epoch)
    PROGRESS_LOGGER.info("trial 1", extra={"persistent": True})
    tfx_logging.info("a library's notice")
    tfx_logging.info("Component maint_Trainer is finished.")


def test_piped_output_has_a_line_for_each_epoch(tmp_path, capfd):
    with show_progress(tmp_path / "log", is_visible=True):
        log_training_step()
    *status_lines, step_line = capfd.readouterr().err.strip("\n").splitlines()
    assert status_lines == ["    maint Trainer: epoch 1", "    maint Trainer: epoch 2", "    trial 1"]
    assert step_line.startswith("  maint Trainer ") and step_line.endswith(" s  epoch 2")
    assert "a library's notice" in (tmp_path / "log").read_text()


def test_terminal_shows_epochs_only_in_the_bar(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # rich then treats any stream as a terminal
    monkeypatch.setenv("TERM", "xterm")
    with show_progress(tmp_path / "log", is_visible=True):
        log_training_step()
    output = capfd.readouterr().err
    assert "maint Trainer: epoch" not in output
    assert "trial 1" in output


def test_hidden_progress_prints_nothing(tmp_path, capfd):
    with show_progress(tmp_path / "log", is_visible=False):
        log_training_step()
    assert capfd.readouterr().err == ""
