import os

import pytest
from upath import UPath

from facetrec import Config
from facetrec.store.fingerprint import compute_fingerprint, hash_data, hash_settings


@pytest.mark.parametrize("protocol", ["", "file://", "memory://"])
def test_data_hash_is_stable_across_releases_and_file_systems(tmp_path, protocol):
    events_file = UPath(f"{protocol}{tmp_path}/day=1/events.csv")
    events_file.parent.mkdir(parents=True)
    events_file.write_bytes(b"user,item\n" * 200_000)
    config = Config(root=str(tmp_path), events={"path": str(events_file), "target": "buy"})
    assert hash_data(config, "maint") == "70ed5c6938af3a92"


def test_edit_with_same_size_and_mtime_changes_only_its_models_fingerprint(tmp_path):
    events_file = tmp_path / "events.csv"
    events_file.write_text("u0001")
    (tmp_path / "reviews.csv").write_text("u0001")
    (tmp_path / "facetrec.yaml").write_text("events: {path: events.csv, target: buy}\nreviews: {path: reviews.csv}\n")
    config = Config.load(tmp_path / "facetrec.yaml")
    original_fingerprints = {model: compute_fingerprint(config, model) for model in config.models}
    original_stat = events_file.stat()
    events_file.write_text("u0002")
    os.utime(events_file, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert compute_fingerprint(config, "maint") != original_fingerprints["maint"]
    assert compute_fingerprint(config, "mamf") == original_fingerprints["mamf"]


def test_precision_changes_the_settings_hash_and_the_device_does_not():
    config = Config(events={"path": "events.csv", "target": "buy"})
    original_hash = hash_settings(config, "maint")
    assert hash_settings(config.model_copy(update={"precision": "mixed_bfloat16"}), "maint") != original_hash
    assert hash_settings(config.model_copy(update={"device": "cpu"}), "maint") == original_hash
