"""The training step: traced once for batches of any size, or compiled by XLA for batches padded to fixed sizes."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras as keras

from facetrec.components.plugin import Batch
from facetrec.models.base.tf_internals import map_replica_specs

SIZING_BATCH_COUNT = 64  # the first batches determine the padded sizes; a larger one later causes a recompilation
PADDING_HEADROOM = 1.1
PADDING_MULTIPLE = 64


class TrainStep:
    """Applies the gradients of `network.compute_batch_loss`.

    Under a distribution strategy every worker builds the same batches, and each replica trains on its share of them.
    """

    def __init__(
        self, network: keras.Model, optimizer: keras.optimizers.Optimizer, strategy: tf.distribute.Strategy, xla: bool
    ) -> None:
        self.network = network
        self.optimizer = optimizer
        self.strategy = strategy
        self.use_xla = xla
        self.is_distributed = strategy is not tf.distribute.get_strategy()
        self.padded_sizes: dict[str, int] = {}  # under XLA, the first dimension of each array
        self._function: Callable[..., tf.Tensor] | None = None
        self._gradient_function = self._compute_gradients
        # The all-reduce of the replicas' gradients must stay outside the compiled function.
        if xla and self.is_distributed:
            self._gradient_function = tf.function(self._compute_gradients, autograph=False, jit_compile=True)

    def run_batches(self, batches: Iterable[Batch]) -> list[float]:
        """Train on `batches` and return each step's loss. A second thread builds the next batch during each step."""
        inputs = map(self._distribute, self.group_batches(iter(batches)))
        losses = []
        with ThreadPoolExecutor(1) as executor:
            prefetched = executor.submit(next, inputs, None)
            while True:
                batch = prefetched.result()
                if batch is None:
                    break
                prefetched = executor.submit(next, inputs, None)
                losses.append(self.get_function(batch)(batch))
        # Converting a loss waits for its step, so that is left until the end.
        return [float(loss) for loss in losses]

    def group_batches(self, batches: Iterator[Batch]) -> Iterator[list[Batch]]:
        """Yield lists with one batch for each replica, padded under XLA. An incomplete last list repeats batches."""
        if self.use_xla and not self.padded_sizes:
            first_batches = list(itertools.islice(batches, SIZING_BATCH_COUNT))
            self._grow_padded_sizes(first_batches)
            batches = itertools.chain(first_batches, batches)
        replica_count = self.strategy.num_replicas_in_sync
        while True:
            group = list(itertools.islice(batches, replica_count))
            if not group:
                return
            if self.use_xla:
                self._grow_padded_sizes(group)
                group = [self._pad_batch(batch) for batch in group]
            yield list(itertools.islice(itertools.cycle(group), replica_count))

    def get_function(self, batch: Any) -> Any:
        """Return the step as a `tf.function`. The first call creates it for inputs like `batch`."""
        if self._function is None:
            specs = tf.nest.map_structure(_relax_first_dimension, tf.nest.map_structure(tf.type_spec_from_value, batch))
            self._function = tf.function(
                self._train_all_replicas if self.is_distributed else self._train_replica,
                input_signature=None if self.use_xla else [specs],
                autograph=False,
                jit_compile=self.use_xla and not self.is_distributed,
            )
        return self._function

    def _grow_padded_sizes(self, batches: list[Batch]) -> None:
        for batch in batches:
            for name, values in batch.items():
                if len(values) >= self.padded_sizes.get(name, 0):
                    block_count = int(PADDING_HEADROOM * len(values)) // PADDING_MULTIPLE + 1
                    self.padded_sizes[name] = block_count * PADDING_MULTIPLE

    def _pad_batch(self, batch: Batch) -> Batch:
        return {name: _pad_rows(batch[name], size) for name, size in self.padded_sizes.items()}

    def _distribute(self, group: list[Batch]) -> Any:
        def get_replica_batch(context: Any) -> dict[str, tf.Tensor]:
            return {name: tf.constant(values) for name, values in group[context.replica_id_in_sync_group].items()}

        return self.strategy.experimental_distribute_values_from_function(get_replica_batch)

    def _train_all_replicas(self, batch: Batch) -> tf.Tensor:
        train_replica = tf.autograph.experimental.do_not_convert(self._train_replica)
        return self.strategy.reduce("SUM", self.strategy.run(train_replica, (batch,)), axis=None)

    def _train_replica(self, batch: Batch) -> tf.Tensor:
        loss, gradients = self._gradient_function(batch)
        pairs = zip(gradients, self.network.trainable_weights, strict=True)
        self.optimizer.apply_gradients((gradient, weight) for gradient, weight in pairs if gradient is not None)
        return loss

    def _compute_gradients(self, batch: Batch) -> tuple[tf.Tensor, list]:
        with tf.GradientTape() as tape:
            loss = self.network.compute_batch_loss(batch, training=True) / self.strategy.num_replicas_in_sync
        return loss, tape.gradient(loss, self.network.trainable_weights)


def _pad_rows(values: np.ndarray, row_count: int) -> np.ndarray:
    """Return `values` followed by rows of zeros, with `row_count` rows in total."""
    padded = np.zeros((row_count, *values.shape[1:]), values.dtype)
    padded[: len(values)] = values
    return padded


def _relax_first_dimension(spec: tf.TypeSpec) -> tf.TypeSpec:
    """Return the spec of a tensor or of a distributed value, with an unknown first dimension."""
    if not isinstance(spec, tf.TensorSpec):
        return map_replica_specs(_relax_first_dimension, spec)
    return tf.TensorSpec([None, *spec.shape[1:]] if spec.shape.rank else [], spec.dtype)
