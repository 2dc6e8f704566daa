"""Distributed training. With several machines, the chief runs the pipeline and the workers join each training job."""

from collections.abc import Iterator
from functools import cache

import tensorflow as tf
from upath import UPath

from facetrec.store.io.atomic import write_atomically
from facetrec.store.layout import RootLayout


@cache
def get_strategy(name: str, device: str) -> tf.distribute.Strategy:
    """Return the strategy for the config's `strategy` value, over the devices of the type `device`.

    The result is cached, because a process can have only one multi-worker strategy, which must be created before
    TensorFlow runs any op.
    """
    if name == "multi-worker":
        return tf.distribute.MultiWorkerMirroredStrategy()
    if name == "mirrored":
        device_names = [logical_device.name for logical_device in tf.config.list_logical_devices(device)]
        return tf.distribute.MirroredStrategy(device_names)
    return tf.distribute.get_strategy()


def broadcast_job(strategy: tf.distribute.Strategy, layout: RootLayout, job_json: str) -> None:
    """On the chief, write the job under the shared root and signal the workers to read it."""
    with write_atomically(_get_job_file(layout)) as temp_file:
        temp_file.write_text(job_json, encoding="utf-8")
    _synchronize(strategy, has_job=True)


def stop_workers(strategy: tf.distribute.Strategy) -> None:
    """On the chief, signal the workers that no further job follows."""
    _synchronize(strategy, has_job=False)


def receive_jobs(strategy: tf.distribute.Strategy, layout: RootLayout) -> Iterator[str]:
    """On a worker, yield the JSON of each job that the chief broadcasts, until it calls `stop_workers`."""
    while _synchronize(strategy, has_job=False):
        yield _get_job_file(layout).read_text(encoding="utf-8")


def _synchronize(strategy: tf.distribute.Strategy, has_job: bool) -> bool:
    """Wait until all workers have called this, and return whether any of them passed `has_job=True`."""
    flags = strategy.run(tf.identity, (tf.constant(float(has_job)),))
    return bool(strategy.reduce("SUM", flags, axis=None))


def _get_job_file(layout: RootLayout) -> UPath:
    return layout.checkpoints_directory / "job.json"
