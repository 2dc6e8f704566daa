"""The directory layout of a config's root."""

import re
from pathlib import Path

from upath import UPath

from facetrec.buckets import is_in_bucket, translate_bucket_errors
from facetrec.errors import InputError
from facetrec.store.io.atomic import PARTIAL_PREFIX, remove_path
from facetrec.store.version_files import MANIFEST_FILE

# Glob prefixes of the directories that get atomic writes. The shop API cleans its own directory.
_ATOMIC_WRITE_DIRECTORIES = ("", "checkpoints/", "outcomes/", "reports/", "serving/", "serving/*/")


class RootLayout:
    """The paths under `root`, which is a local directory or a URL in a bucket. The constructor does no I/O."""

    def __init__(self, root: str) -> None:
        self.root = UPath(root)
        self.artifacts_directory = self.root / "artifacts"  # TFX's pipeline root
        self.checkpoints_directory = self.root / "checkpoints"
        self.rejects_directory = self.root / "rejects"
        self.reports_directory = self.root / "reports"
        self.trials_directory = self.root / "trials"
        self.catalogue_history_file = self.root / "catalogue.parquet"
        self.erasure_record_file = self.root / "erased-ids.json"
        self.erasure_state_file = self.root / "erasure.json"
        self.last_run_file = self.root / "last-run.json"
        self.model_config_file = self.root / "serving" / "models.config"
        # SQLite, the file lock and the log need a local disk.
        if is_in_bucket(self.root):
            self.local_directory = Path(".facetrec", re.sub(r"\W+", "-", root)).absolute()
        else:
            self.local_directory = Path(self.root.path)
        self.log_file = self.local_directory / "facetrec.log"
        self.metadata_database = self.local_directory / "metadata.sqlite"  # TFX's ML Metadata

    def get_serving_directory(self, model: str) -> UPath:
        """Return the directory that contains the model's numbered versions."""
        return self.root / "serving" / model

    def get_result_file(self, model: str) -> UPath:
        """Return the path of the RunResult of the model's latest training run."""
        return self.root / "outcomes" / f"{model}.json"

    def get_tuned_settings_file(self, model: str) -> UPath:
        return self.root / "outcomes" / f"{model}.tuned.json"

    def get_rejects_file(self, table_name: str) -> UPath:
        return self.rejects_directory / f"{table_name}.csv"

    def list_numbered_directories(self, model: str) -> list[UPath]:
        """Return the directories that TF Serving treats as versions, complete or not, in ascending order."""
        serving_directory = self.get_serving_directory(model)
        with translate_bucket_errors(self.root):
            if not serving_directory.exists():
                return []
            directories = [path for path in serving_directory.iterdir() if path.name.isdecimal()]
        return sorted(directories, key=lambda directory: int(directory.name))

    def list_versions(self, model: str) -> list[UPath]:
        """Return the published versions in ascending order. A version is complete once it has a manifest."""
        return [path for path in self.list_numbered_directories(model) if (path / MANIFEST_FILE).exists()]

    def get_live_version(self, model: str) -> UPath | None:
        """Return the published version with the highest number, or None if there is none."""
        versions = self.list_versions(model)
        return versions[-1] if versions else None

    def require_live_version(self, model: str) -> UPath:
        """Return the live version. Raises InputError if there is none."""
        live_version = self.get_live_version(model)
        if live_version is None:
            serving_directory = self.get_serving_directory(model)
            raise InputError(f"No {model} model has been pushed to {serving_directory}; run `facetrec run` first.")
        return live_version

    def remove_partial_files(self) -> None:
        """Remove the staging paths that a killed command left. The caller must hold the root's lock."""
        for directory_pattern in _ATOMIC_WRITE_DIRECTORIES:
            for path in list(self.root.glob(f"{directory_pattern}{PARTIAL_PREFIX}*")):
                remove_path(path)
