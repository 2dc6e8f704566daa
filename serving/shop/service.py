"""The components behind the API's routes, and the background tasks that keep them up to date."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from facetrec.config.config import Config
from facetrec.errors import InputError
from facetrec.serving.shop import processes
from facetrec.serving.shop.recommend.inventory import Inventory
from facetrec.serving.shop.recommend.recommender import RecommendationService
from facetrec.serving.shop.recommend.restocks import Restocks
from facetrec.serving.shop.storage.erasure import ErasureList
from facetrec.serving.shop.storage.histories import open_history_store
from facetrec.serving.shop.storage.histories.base import EXPORT_MARKER
from facetrec.serving.shop.storage.history_loader import compute_export_key, load_exported_histories
from facetrec.serving.shop.storage.impression_log import Impression, ImpressionLog
from facetrec.serving.shop.storage.ingestion import EventIngestor
from facetrec.serving.shop.storage.replay import LogReplayer
from facetrec.store.last_run import LastRun, read_last_run
from facetrec.store.layout import RootLayout

logger = logging.getLogger(__name__)
T = TypeVar("T")

IMPRESSION_FLUSH_INTERVAL_SECONDS = 0.1
EXPORT_RETRY_INTERVAL_SECONDS = 300  # before an unchanged export that failed to load is tried again
# Names under `faults` in `/health`.
_HISTORY_STORE_FAULT = "history store"
_WRITE_FAULT = "writes"


class _BackgroundTask(NamedTuple):
    name: str  # public: `/health` lists it under `faults`
    run: Callable[[], Awaitable[None]]
    interval_seconds: float


class ShopService:
    """The state of one API process.

    It checks for a new model version, catalogue and erasure list every `poll_interval_seconds`.
    """

    def __init__(
        self, config: Config, model_url: str, poll_interval_seconds: float, config_file: Path | None = None
    ) -> None:
        layout = RootLayout(config.root)
        self.config = config
        self.model_name = config.select_model(config.shop.model)
        self.last_run: LastRun | None = None
        self.history_store = open_history_store(config)
        self.erasure_list = ErasureList(config)
        self.inventory = Inventory(config)
        self._replayer = LogReplayer(layout, self.history_store, self.erasure_list, self._report_data_loss)
        self.ingestor = EventIngestor(config, self.history_store, self.erasure_list, self._replayer)
        restocks = Restocks(config, self.inventory, config_file)
        self.recommender = RecommendationService(
            config, model_url, self.history_store, self.inventory, self.erasure_list, restocks
        )
        self.recommender.traffic_split.save(layout)
        self.task_errors: dict[str, str] = {}  # the message of each background task whose latest attempt failed

        self._poll_interval_seconds = poll_interval_seconds
        self._impression_log = ImpressionLog(layout)
        # Writes have their own thread, so that writes waiting for the event log's lock can't exhaust the readers' pool.
        self._write_executor = ThreadPoolExecutor(1)
        self._export_loader: BaseProcess | None = None
        self._export_loader_lock = threading.Lock()
        self._attempted_export_key = ""
        self._export_retry_time = 0.0

    def load_histories(self) -> None:
        """Fill the history store before the first request.

        This waits only if no export has been loaded yet. A changed export is loaded later, in the background.
        """
        try:
            self.history_store.check_settings()
            self.history_store.delete_earlier_formats()
            self._replayer.replay_log()
            if self.config.events and EXPORT_MARKER not in self.history_store.get_markers():
                processes.start_process(load_exported_histories, self.config).join()
                if EXPORT_MARKER not in self.history_store.get_markers():
                    raise InputError("The histories can't be loaded from `events`, so the shop API has not started.")
        except ConnectionError as error:
            raise InputError(str(error)) from error

    async def run_write(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run `function(*arguments)` on the thread that is reserved for writes.

        From a failure, such as a full disk, until the next success, `task_errors` has its message.
        """
        try:
            result = await asyncio.get_running_loop().run_in_executor(self._write_executor, function, *arguments)
        except OSError as error:
            self._record_error(_WRITE_FAULT, str(error))
            raise
        self.task_errors.pop(_WRITE_FAULT, None)
        return result

    @asynccontextmanager
    async def run_background_tasks(self) -> AsyncIterator[None]:
        """Run the periodic tasks within the context.

        Models, restocks and the last run are polled once before it is entered, and impressions are flushed at its exit.
        """
        interval = self._poll_interval_seconds
        long_interval = 10 * interval  # for the tasks that list directories, which may hold many files
        poll_models = _BackgroundTask("model", self._poll_models, interval)
        flush_impressions = _BackgroundTask(
            "log of answers", self._flush_impressions, IMPRESSION_FLUSH_INTERVAL_SECONDS
        )
        poll_last_run = _BackgroundTask("last run", partial(asyncio.to_thread, self._read_last_run), long_interval)
        poll_restocks = _BackgroundTask(
            "restocks", partial(asyncio.to_thread, self.recommender.poll_restocks), interval
        )
        tasks = [
            poll_models,
            _BackgroundTask("catalogue", partial(asyncio.to_thread, self.inventory.refresh), interval),
            _BackgroundTask("erasure list", partial(asyncio.to_thread, self.erasure_list.refresh), interval),
            _BackgroundTask(_HISTORY_STORE_FAULT, partial(asyncio.to_thread, self._repair_history_store), interval),
            _BackgroundTask("histories", partial(asyncio.to_thread, self._replayer.replay_segments), long_interval),
            _BackgroundTask("export", partial(asyncio.to_thread, self._reload_changed_export), long_interval),
            poll_restocks,
            poll_last_run,
            flush_impressions,
        ]
        await asyncio.gather(self._run_once(poll_models), self._run_once(poll_last_run))
        await self._run_once(poll_restocks)
        running_tasks = [asyncio.create_task(self._run_periodically(task)) for task in tasks]
        try:
            yield
        finally:
            for running_task in running_tasks:
                running_task.cancel()
            await self._run_once(flush_impressions)

    async def _run_periodically(self, task: _BackgroundTask) -> None:
        while True:
            await asyncio.sleep(task.interval_seconds)
            await self._run_once(task)

    async def _run_once(self, task: _BackgroundTask) -> None:
        """Run `task`, and record its error in `task_errors`. An error that repeats is logged once."""
        try:
            await task.run()
            self.task_errors.pop(task.name, None)
        except Exception as error:  # after any failure of a file or a server, the API serves from its current state
            self._record_error(task.name, str(error))

    def _record_error(self, name: str, message: str) -> None:
        if self.task_errors.get(name) != message:
            logger.warning("The task %r failed: %s", name, message)
        self.task_errors[name] = message

    def _report_data_loss(self) -> None:
        self._record_error(_HISTORY_STORE_FAULT, "The history store has lost data; replaying the event log.")

    def _repair_history_store(self) -> None:
        """Rebuild what the store has lost. Raise ConnectionError until the export has been loaded again."""
        self._replayer.repair_store()
        if self.config.events and not self.history_store.get_marker(EXPORT_MARKER):
            self._reload_changed_export()
            raise ConnectionError("The history store has lost data; loading the export.")

    async def _poll_models(self) -> None:
        """Update each variant's model version and the fallback. Raise ConnectionError if a model is not served."""
        clients = set(self.recommender.model_clients.values())
        await asyncio.gather(*(asyncio.to_thread(client.refresh) for client in clients))
        await self.recommender.refresh_fallback()
        for client in clients:
            if client.error_message:
                raise ConnectionError(client.error_message)

    def _read_last_run(self) -> None:
        self.last_run = read_last_run(RootLayout(self.config.root), self.model_name)

    def _reload_changed_export(self) -> None:
        """Start a loader process if the config's event files differ from those in the history store."""
        with self._export_loader_lock:
            if not self.config.events or (self._export_loader and self._export_loader.is_alive()):
                return
            export_key = compute_export_key(self.config)
            if export_key == self.history_store.get_marker(EXPORT_MARKER):
                return
            has_failed = self._export_loader and self._export_loader.exitcode
            if has_failed and export_key == self._attempted_export_key and time.time() < self._export_retry_time:
                raise InputError("The files of `events` can't be loaded; `facetrec check` gives the cause.")
            self._export_loader = processes.start_process(load_exported_histories, self.config)
            self._attempted_export_key = export_key
            self._export_retry_time = time.time() + EXPORT_RETRY_INTERVAL_SECONDS

    async def _flush_impressions(self) -> None:
        impressions = self.recommender.take_pending_impressions()
        if impressions:
            await asyncio.to_thread(self._append_impressions, impressions)

    def _append_impressions(self, impressions: list[Impression]) -> None:
        with self._impression_log.lock():
            erased_users = self.erasure_list.get_current_users()
            self._impression_log.append(
                [impression for impression in impressions if impression.user not in erased_users]
            )
