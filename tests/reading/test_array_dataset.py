"""`balanced_dataset`, on arrays and on datasets."""

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf

from tests.support.recipe_cases import check_steps, counts_by_step
from tfx_balance import (
    BalancedSampler,
    BalanceError,
    ClassSummary,
    Episodes,
    Equal,
    Phases,
    Progressive,
    RepeatFactors,
    balanced_dataset,
)

Dataset = tf.data.Dataset

Y = np.repeat([0, 1, 2], [40, 12, 8])
ROWS = np.arange(60)


def take(dataset, steps):
    return next(dataset.batch(steps).as_numpy_iterator())


def sampled(recipe, steps, labels=Y, **options):
    sampler = BalancedSampler(labels, recipe, **options)
    return np.array([batch for _ in range(steps // len(sampler) + 1) for batch in sampler])[:steps]


@pytest.mark.parametrize("recipe", [Equal(600), Phases({0: Progressive(7, 20), 30: RepeatFactors(7, 0.5)})])
def test_the_rows_are_those_of_the_sampler(recipe):
    dataset = balanced_dataset((ROWS, Y), recipe, seed=3, start_step=5)
    rows, y = take(dataset, 70)
    assert (rows == sampled(recipe, 75, seed=3)[5:]).all()
    assert (y == Y[rows]).all()


def test_a_new_iterator_goes_on_or_follows_a_variable():
    dataset, whole = balanced_dataset((ROWS, Y), Equal(6)), sampled(Equal(6), 12).tolist()
    assert [rows.numpy().tolist() for _ in range(3) for rows, _ in dataset.take(4)] == whole
    step = tf.Variable(7, dtype=tf.int64)
    dataset = balanced_dataset((ROWS, Y), Equal(6), start_step=step)
    for value in (7, 2):
        step.assign(value)
        assert next(iter(dataset))[0].numpy().tolist() == whole[value]


def test_workers_share_the_rows():
    contexts = [tf.distribute.InputContext(2, worker, 2) for worker in range(2)]
    rows = np.stack(
        [take(balanced_dataset((ROWS, Y), Equal(6), input_context=c), 30)[0] for c in contexts], 1
    )
    check_steps([40, 12, 8], Y[rows], rows - np.array([0, 40, 52])[Y[rows]])


def test_each_kind_of_column_keeps_its_rows_and_a_static_batch_size(tmp_path):
    for row in ROWS:
        (tmp_path / f"{row}é").write_text(str(row))
    x = {
        "image": np.broadcast_to(ROWS[:, None, None].astype(np.uint8), (60, 2, 3)),
        "path": [tmp_path / f"{row}é" for row in ROWS],
        "pair": (ROWS.tolist(), tf.constant(ROWS)),
        "table": pd.DataFrame({"number": ROWS, "text": ROWS.astype(str)}, index=ROWS[::-1]),
        "words": tf.ragged.constant([[row] * (row % 3) for row in ROWS]),
    }
    dataset = balanced_dataset((x, pd.Series(np.array(["a", "b", "c"])[Y])), Equal(6))
    assert dataset.element_spec[0]["image"] == tf.TensorSpec([6, 2, 3], tf.uint8)
    read = dataset.map(lambda x, y: (x, tf.map_fn(tf.io.read_file, x["path"]), y))
    (batch, contents, y), rows = next(iter(read)), sampled(Equal(6), 1)[0]
    for column in (batch["image"][:, 0, 0], contents, *batch["pair"], *batch["table"].values()):
        assert list(map(int, column.numpy())) == rows.tolist()
    assert batch["words"].to_list() == [[row] * (row % 3) for row in rows]
    assert y.numpy().tolist() == [b"a", b"b", b"c"] * 2


def test_a_finite_dataset_gives_the_batches_of_its_arrays():
    labels = np.tile(Y, 20)
    elements = Dataset.from_tensor_slices((np.arange(1200), tf.one_hot(labels, 3))).filter(lambda *_: True)
    elements = elements.map(lambda row, y: ({"row": row, "words": tf.range(row % 3)}, y))
    x, y = next(iter(balanced_dataset(elements, Equal(90))))
    rows = sampled(Equal(90), 1, labels)[0]
    assert (x["row"].numpy() == rows).all()
    assert (x["words"].row_lengths().numpy() == rows % 3).all()
    assert (y.numpy() == np.eye(3)[labels[rows]]).all()


def test_episodes_have_a_y_of_their_own():
    rows, y = take(balanced_dataset((ROWS, Y), Episodes(2, 1, 2)), 9)
    assert (y == [0, 1, 0, 0, 1, 1]).all()
    assert (Y[rows][:, 0] == Y[rows][:, 3]).all()


def test_a_number_is_balanced_by_its_bins_and_weighted_back():
    target = np.random.default_rng(0).exponential(size=2000)
    bins = np.digitize(target, [1, 2, 3])
    _, y, weight = take(balanced_dataset((target, target), Equal(200), labels=bins, weights="natural"), 200)
    assert (counts_by_step(np.digitize(y, [1, 2, 3]), 4) == 50).all()
    assert (y * weight).mean() == pytest.approx(target.mean(), rel=0.005)
    assert y.mean() > 2 * target.mean()


def test_keras_learns_the_rare_class_and_resumes_by_its_own_count():
    labels = np.repeat([0, 1], [950, 50])
    x = (np.random.default_rng(0).normal(size=1000) + 1.5 * labels).astype(np.float32)[:, None]
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.5), keras.losses.BinaryCrossentropy(from_logits=True))
    dataset = balanced_dataset((x, labels), Equal(50), start_step=model.optimizer.iterations)
    steps = ClassSummary.from_labels(labels).steps_per_epoch(Equal(50))
    model.fit(dataset, steps_per_epoch=steps, epochs=2, verbose=0)
    assert (model(x[labels == 1]).numpy() > 0).mean() > 0.65
    assert (next(iter(dataset))[0].numpy() == x[sampled(Equal(50), 2 * steps + 1, labels)[-1]]).all()


PAIRS = Dataset.from_tensor_slices((ROWS, Y))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (ROWS, r"must be a pair \(x, y\) .* not ndarray"),
        ((ROWS, Y, Y), "not tuple of 3"),
        ((ROWS[:9], Y), r"60 labels, but x has the shape \(9,\)"),
        (([ROWS, ROWS], Y), "pass x as a tuple or a dict"),
        (([[0] * row for row in ROWS], Y), "as a tf.RaggedTensor"),
        (({"text": ["a", None] * 30}, Y), r"x\['text'\] cannot be made a tensor"),
        ((scipy.sparse.eye(60), Y), "make a sparse matrix dense"),
        ((ROWS, {"a": Y, "b": Y}), "with labels="),
        ((ROWS, Y + 0.5), "numpy.digitize"),
        (PAIRS.repeat(), "never ends"),
        (PAIRS.take(0), "is empty"),
        (PAIRS.batch(8), r"Call unbatch\(\)"),
        (Dataset.from_tensor_slices((ROWS, ROWS % 2)).batch(6, drop_remainder=True), r"Call unbatch\(\)"),
        (Dataset.range(3), r"must yield pairs"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_data_is_refused_with_the_way_out(data, message):
    with pytest.raises(BalanceError, match=message):
        balanced_dataset(data, Equal(6))


@pytest.mark.parametrize(
    "wrong", [{"weights": "balanced"}, {"weights": np.ones(3)}, {"seed": -1}, {"batches": 4}]
)
def test_a_wrong_argument_is_refused_before_the_data_is_collected(wrong):
    unreadable = tf.data.Dataset.range(4).map(lambda i: (tf.debugging.check_numerics(i / 0, "read"), i))
    with pytest.raises(BalanceError, match=f"{next(iter(wrong))} must be"):
        balanced_dataset(unreadable, **{"batches": Equal(2), **wrong})
