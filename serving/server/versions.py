"""Loading and unloading the versions of a model as they are pushed and deleted."""

import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from upath import UPath

from facetrec.serving.saved_model.loader import LoadedModel
from facetrec.serving.saved_model.validation import get_error_message, validate_loaded_model
from facetrec.serving.server.errors import VersionLoadingError
from facetrec.store.io import local_copy
from facetrec.store.layout import RootLayout
from facetrec.store.registry.versions import get_version_labels
from facetrec.store.version_files import MANIFEST_FILE

logger = logging.getLogger(__name__)

CANARY_LABEL = "canary"
STABLE_LABEL = "stable"
VERSION_LABELS = (CANARY_LABEL, STABLE_LABEL)


@dataclass(frozen=True)
class LoadedVersion:
    model_name: str
    number: int
    model: LoadedModel


class VersionManager:
    """Keeps a model's newest valid version loaded, and also its stable version once that has been requested.

    All loading runs on one background thread. Each public attribute is replaced in a single assignment, so request
    threads read them without a lock. A replaced version stays in memory until its last request ends.

    Attributes:
        live_version: The newest version that loads and passes validation. It has the label `canary`.
        stable_version: The version with the label `stable`.
        inactive_versions: The error message of each rejected version, and "" for each unloaded one, by number.
    """

    def __init__(self, layout: RootLayout, model_name: str) -> None:
        self.live_version: LoadedVersion | None = None
        self.stable_version: LoadedVersion | None = None
        self.inactive_versions: dict[int, str] = {}
        self._layout = layout
        self._model_name = model_name
        self._rejected_file_listings: dict[int, object] = {}
        self._loader = ThreadPoolExecutor(1)
        self._first_stable_load: Future | None = None
        self._first_stable_load_lock = threading.Lock()

    def get_loaded_versions(self) -> dict[int, LoadedVersion]:
        return {version.number: version for version in (self.stable_version, self.live_version) if version}

    def get_version_by_label(self, label: str) -> LoadedVersion | None:
        """Return the version with `label`, if it is loaded.

        The first request for `stable` starts to load it, and `VersionLoadingError` is raised until that has finished.
        """
        if label == CANARY_LABEL:
            return self.live_version
        with self._first_stable_load_lock:
            if self._first_stable_load is None:
                self._first_stable_load = self._loader.submit(self._refresh_versions)
        if not self._first_stable_load.done():
            raise VersionLoadingError(self._first_stable_load)
        return self.stable_version

    def refresh(self) -> None:
        """Poll the serving directory once, and block until any new version has loaded."""
        self._loader.submit(self._refresh_versions).result()

    def _refresh_versions(self) -> None:
        # These stay referenced during the refresh, because the previous live version often becomes the stable one.
        previous_versions = self.get_loaded_versions()
        try:
            self.live_version = self._load_newest_version(previous_versions)
            with self._first_stable_load_lock:
                is_stable_requested = self._first_stable_load is not None
            if is_stable_requested:
                self._refresh_stable_version(previous_versions | self.get_loaded_versions())
        except Exception as error:  # after any storage error, the loaded versions keep serving
            logger.warning("Can't poll for new versions of %s: %s", self._model_name, error)

        current_numbers = self.get_loaded_versions().keys()
        for number in sorted(previous_versions.keys() ^ current_numbers):
            action = "Serving" if number in current_numbers else "Unloaded"
            logger.info("%s %s version %d.", action, self._model_name, number)
        messages = self.inactive_versions | dict.fromkeys(previous_versions, "")
        self.inactive_versions = {number: text for number, text in messages.items() if number not in current_numbers}

    def _refresh_stable_version(self, loaded_versions: dict[int, LoadedVersion]) -> None:
        """Follow the `stable` label. If its new version doesn't load, keep the current one unless that is deleted."""
        try:
            directory = get_version_labels(self._layout, self._model_name).get(STABLE_LABEL)
            if directory:
                self.stable_version = self._load_version(directory, loaded_versions) or self.stable_version
        finally:
            if self.stable_version and self._is_deleted(self.stable_version):
                self.stable_version = None

    def _load_newest_version(self, loaded_versions: dict[int, LoadedVersion]) -> LoadedVersion | None:
        live_version = self.live_version
        # Checked before the listing, so that the listing includes the version with which an erasure replaced it.
        if live_version and self._is_deleted(live_version):
            live_version = None
        for directory in reversed(self._layout.list_versions(self._model_name)):
            # Never fall back to an older version just because a listing omits the live one.
            if live_version and int(directory.name) <= live_version.number:
                break
            version = self._load_version(directory, loaded_versions)
            if version:
                return version
        return live_version

    def _is_deleted(self, version: LoadedVersion) -> bool:
        """Return whether the version's manifest is missing. Any other storage error propagates."""
        manifest_file = self._layout.get_serving_directory(self._model_name) / str(version.number) / MANIFEST_FILE
        try:
            manifest_file.fs.info(manifest_file.path)  # `exists` would return False on any error
        except FileNotFoundError:
            return True
        return False

    def _load_version(self, directory: UPath, loaded_versions: dict[int, LoadedVersion]) -> LoadedVersion | None:
        """Return the version in `directory`, from `loaded_versions` if possible, or None if it is invalid."""
        number = int(directory.name)
        if number in loaded_versions:
            return loaded_versions[number]
        # A rejected version is retried only when its files change, as they do while it is being copied.
        file_listing = directory.fs.find(directory.path, detail=True)
        if self._rejected_file_listings.get(number) == file_listing:
            return None

        # A failed download propagates, so it is retried at the next poll.
        with local_copy.open_for_reading(directory) as local_directory:
            try:
                model = LoadedModel(UPath(local_directory), busy=True)
                errors = validate_loaded_model(model, local_directory)
            except Exception as error:  # a corrupt file can raise any exception
                errors = [get_error_message(error)]
        if not errors:
            return LoadedVersion(self._model_name, number, model)

        message = " ".join(errors)
        logger.warning("Rejected %s version %d: %s", self._model_name, number, message)
        self._rejected_file_listings[number] = file_listing
        self.inactive_versions = self.inactive_versions | {number: message}
        return None
