"""What `reading.tensorflow.internals` assumes. A failure here means that TensorFlow has changed inside."""

import gc
import threading
import weakref

import numpy as np
import tensorflow as tf

from tfx_balance.reading.tensorflow import internals


def test_a_map_runs_in_the_calling_thread_and_keeps_the_cardinality():
    def thread(_):
        return tf.numpy_function(lambda: np.uint64(threading.get_ident()), [], tf.uint64)

    dataset = internals.map_in_calling_thread(tf.data.Dataset.range(3), thread)
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False
    assert dataset.cardinality() == 3
    assert set(dataset.with_options(options).as_numpy_iterator()) == {threading.get_ident()}


def test_a_function_runs_when_an_iterator_is_made():
    value = [1]
    dataset = internals.when_an_iterator_is_made(
        lambda: tf.reshape(tf.numpy_function(lambda: np.int64(value[0]), [], tf.int64), []),
        tf.TensorSpec([], tf.int64),
    )
    value[0] = 2
    iterator = iter(dataset)
    value[0] = 3
    assert (next(iterator), next(iter(dataset))) == (2, 3)


def test_an_iterator_keeps_an_object_alive_through_a_tensor_in_its_state():
    references = []

    def make():
        references.append(weakref.ref(owned := threading.Event()))
        return internals.keeping_alive(owned)

    def step(_, element):
        return tf.ensure_shape(tf.numpy_function(make, [], tf.uint8), [1]), element

    next(iterator := iter(tf.data.Dataset.range(1).scan(tf.zeros([1], tf.uint8), step)))
    tf.numpy_function(lambda: np.int64(0), [], tf.int64)
    gc.collect()
    assert references[0]() is not None
    del iterator
    gc.collect()
    assert references[0]() is None


def test_a_strategy_is_seen_before_it_cuts_the_batches_of_a_wrapper(monkeypatch):
    seen = []

    class Watching(internals.Wrapper):
        def cardinality(self):
            seen.append(internals.replicas_of_calling_strategy())
            return super().cardinality()

    dataset = Watching(tf.data.Dataset.range(6).batch(6))
    assert (dataset.cardinality(), seen, next(iter(dataset)).numpy().tolist()) == (1, [1], [*range(6)])
    # A process's devices are fixed, so this strategy only claims to have three.
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    monkeypatch.setattr(type(strategy.extended), "_num_replicas_in_sync", 3)
    strategy.experimental_distribute_dataset(dataset)
    assert 3 in seen
