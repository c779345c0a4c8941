"""Pulls batches out of a dataset as a compiled training loop would, on TensorFlow's default executor."""

import math
import time

import tensorflow as tf

from benchmarks.measure import seconds

SECONDS_EACH = 0.4


class Drain:
    """Calling it returns examples per second of wall time."""

    def __init__(self, dataset: tf.data.Dataset, warm_up_examples: int, period: int = 1) -> None:
        """A dataset that refills its buffers every `period` examples is timed over whole periods."""
        iterator = iter(dataset)

        @tf.function
        def pull(steps: tf.Tensor) -> None:
            for _ in tf.range(steps):
                next(iterator)

        self._pull = pull
        self._batch_size = len(next(iterator)[1])
        self.pull(1)
        self._steps = max(warm_up_examples // self._batch_size, 4)
        self._steps = max(int(self._steps * SECONDS_EACH / seconds(self.pull, self._steps)), 4)
        period_steps = math.ceil(period / self._batch_size)
        self._steps = math.ceil(self._steps / period_steps) * period_steps

    def pull(self, steps: int) -> None:
        self._pull(tf.constant(steps))

    def __call__(self) -> float:
        # Spend what was prefetched during the others' turns, and afterwards let the buffers fill off the clock.
        self.pull(self._steps // 2)
        rate = self._steps * self._batch_size / seconds(self.pull, self._steps)
        time.sleep(0.1)
        return rate


@tf.function
def drain_all(dataset: tf.data.Dataset) -> tf.Tensor:
    """Returns the number of examples in one pass."""
    examples = tf.constant(0)
    for _, y in dataset:
        examples += tf.shape(y)[0]
    return examples
