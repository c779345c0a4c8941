"""`balanced_input_fn` and `eval_input_fn` on real artifacts."""

import functools
import gc
import itertools
import os
import shutil
import time
import weakref

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.components import write_examples
from tests.support.recipe_cases import check_cycles, check_rounds, check_shares, counts_by_step, recipes_for
from tests.support.records import record, sorted_records
from tests.support.runs import take, without_beam
from tests.support.sizes import shrink
from tfx_balance import (
    ArtifactError,
    BalanceError,
    ClassBlocks,
    ClassRuns,
    ClassSummary,
    Episodes,
    Equal,
    Ratios,
    SingleClass,
    balanced_batches,
    balanced_input_fn,
    eval_batches,
    eval_input_fn,
)
from tfx_balance.artifact.blocks import StoredPools
from tfx_balance.batching import passes
from tfx_balance.batching.stream import Stream
from tfx_balance.reading.pooled_splits import PooledSplits
from tfx_balance.reading.reader import Reader

SIZES = [700, 256, 129, 100, 64, 33, 20, 13, 7, 5]
CLASS_OF_ID = np.repeat(np.arange(10), SIZES)


@pytest.fixture(scope="module")
def ten(tmp_path_factory):
    """Ten classes in many blocks and several files."""
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, 100_000)
        records = sorted_records(dict(enumerate(SIZES)), padding=bytes(400))
        return without_beam(tmp_path_factory.mktemp("ten"), records).pattern()


def artifact(folder, counts, first_id=0, **arguments):
    return without_beam(
        folder, sorted_records(counts, first_id), **{"per_class": None, **arguments}
    ).pattern()


@settings(max_examples=15)
@given(recipes_for(SIZES), st.integers(0, 2), st.integers(1, 59), st.sampled_from([1, 50_000, 400_000]))
def test_the_contract_holds_in_memory_streamed_and_resumed(ten, recipe, seed, step, budget):
    ids, y = take(balanced_input_fn(ten, recipe, seed=seed), 60)
    check_shares(recipe, SIZES, CLASS_OF_ID[ids])
    check_cycles(SIZES, CLASS_OF_ID[ids], ids)
    assert isinstance(recipe, Episodes) or (y == CLASS_OF_ID[ids]).all()
    resumed = take(
        balanced_input_fn(ten, recipe, seed=seed, start_step=step, memory_budget=budget), 60 - step
    )
    assert (np.array(resumed) == [ids[step:], y[step:]]).all()
    in_numpy = balanced_batches(ten, recipe, seed=seed, start_step=step, memory_budget=budget)
    assert [(f["id"][:, 0].tolist(), y.tolist()) for f, y in itertools.islice(in_numpy, 60 - step)] == list(
        zip(*(part.tolist() for part in resumed), strict=True)
    )


@pytest.mark.parametrize("memory_budget", [10**7, 10**6], ids=["in memory", "streamed"])
def test_equal_batches_of_640_past_many_pieces(ten, monkeypatch, memory_budget):
    stream = Stream(PooledSplits.open(ten).population, Equal(640))
    rows, places, batches = stream.batches(0, 600).rows, [], Stream.batches
    monkeypatch.setattr(Stream, "batches", lambda *given: places.append(given[1]) or batches(*given))
    ids, y = take(balanced_input_fn(ten, Equal(640), memory_budget=memory_budget), 600)
    assert len([place for place in places if place < 600]) > 15
    assert (counts_by_step(y, 10) == 64).all()
    check_cycles(SIZES, y, ids)
    # The stream, computed in one go, has the same record wherever the pieces have.
    assert len(set(zip(rows.ravel(), ids.ravel(), strict=True))) == sum(SIZES)


def test_the_extras_of_128_take_turns(ten):
    counts = counts_by_step(take(balanced_input_fn(ten, Equal(128)), 200)[1], 10)
    assert set(counts.ravel()) == {12, 13}
    assert (counts.reshape(-1, 5, 10).sum(axis=1) == 64).all()


@pytest.mark.parametrize(
    ("batch_size", "weights", "possible"),
    [
        (100, [0.6, 0.1, 0.2, 0.1], {(60, 10, 20, 10)}),
        (100, np.array([0.6, 0.1, 0.2, 0.1], np.float32), {(60, 10, 20, 10)}),
        (10, [0.7, 0.3], {(7, 3)}),
        (64, [0.1, 0, 0, 0, 0.9], {(6, 0, 0, 0, 58), (7, 0, 0, 0, 57)}),
        (64, np.array([0.5, 0, 0, 0, 0.4]), {(35, 0, 0, 0, 29), (36, 0, 0, 0, 28)}),
        (64, [0, 0, 1], {(0, 0, 64)}),
    ],
)
def test_ratios(ten, batch_size, weights, possible):
    ids, y = take(
        balanced_input_fn(ten, Ratios(batch_size, dict(zip(np.arange(10), weights, strict=False)))), 300
    )
    assert set(map(tuple, counts_by_step(y, len(weights)))) == possible
    check_cycles(SIZES, y, ids)


def test_single_class_batches_of_a_thousand_classes(tmp_path):
    pattern = artifact(tmp_path, {c: 2 + c % 70 for c in range(1000)})
    ids, y = take(balanced_input_fn(pattern, SingleClass(64)), 3100)
    check_shares(SingleClass(64), range(1000), y)
    assert (np.repeat(np.arange(1000), 2 + np.arange(1000) % 70)[ids] == y).all()


def test_five_different_classes_of_eleven(tmp_path):
    sizes = [1, 2, 3, 4, 5, 7, 10, 20, 30, 45, 60]
    ids, y = take(balanced_input_fn(artifact(tmp_path, dict(enumerate(sizes))), ClassBlocks(5, 3)), 300)
    assert (np.sort(counts_by_step(y, 11)) == [0] * 6 + [3] * 5).all()
    check_shares(ClassBlocks(5, 3), sizes, y)
    check_cycles(sizes, y, ids)


def test_runs_carry_on_across_batches(tmp_path):
    _, y = take(balanced_input_fn(artifact(tmp_path, {1: 4, 2: 9, 3: 2, 4: 30, 5: 7}), ClassRuns(14, 3)), 90)
    assert ["".join(map(str, batch)) for batch in y[:2]] == ["11122233344455", "51112223334445"]
    assert (y.reshape(-1, 15) == np.repeat([1, 2, 3, 4, 5], 3)).all()


def test_episodes(ten):
    episodes = Episodes(ways=5, shots=1, queries=4)
    ids, y = take(balanced_input_fn(ten, episodes), 400)
    assert (y == [0, 1, 2, 3, 4, *np.repeat(range(5), 4)]).all()
    assert all(len(set(episode)) == 25 for episode in ids)
    support, query = episodes.split({"id": ids.T})
    smallest = set(np.flatnonzero(CLASS_OF_ID >= 7))
    assert smallest <= set(support["id"].ravel()) & set(query["id"].ravel())
    with pytest.raises(BalanceError, match=r"needs 8 records of a class.* down to 5: 8, 9"):
        balanced_input_fn(ten, Episodes(5, 4, 4))


def test_batches_come_from_the_pool_and_never_from_its_repeats(tmp_path):
    result = without_beam(tmp_path, sorted_records({"a": 100, "b": 7}), per_class=30)
    ids, y = take(balanced_input_fn(result.pattern(), Equal(6)), 70)
    assert set(ids.ravel()) == set(result.values("id"))
    check_cycles([30, 7], y, ids)


def test_a_step_counter_and_a_float_budget_are_taken_as_they_are(ten):
    resumed = balanced_input_fn(ten, Equal(10), start_step=np.int64(3), memory_budget=1e5)
    assert (take(resumed, 2)[0] == take(balanced_input_fn(ten, Equal(10)), 5)[0][3:]).all()


def on_workers(pattern, workers, steps, start_step=0):
    """The ids by step, of all workers side by side."""
    datasets = (
        balanced_input_fn(pattern, Equal(20), input_context=context, start_step=start_step)
        for context in (tf.distribute.InputContext(workers, worker, workers) for worker in range(workers))
    )
    return np.stack([take(dataset, steps)[0] for dataset in datasets], axis=1)


def test_workers_share_one_stream_and_their_number_can_change(ten):
    first, then = on_workers(ten, 4, 25), on_workers(ten, 2, 125, start_step=50)
    for ids in (first, then):
        assert (counts_by_step(CLASS_OF_ID[ids.reshape(-1, 20)], 10) == 2).all()
    ids = np.concatenate([first.ravel(), then.ravel()])
    assert sorted(ids[CLASS_OF_ID[ids] == 0]) == list(range(700))


def test_natural_weights_restore_the_natural_mix(ten):
    dataset = balanced_input_fn(ten, Equal(20), weights="natural")
    assert dataset.element_spec[2] == tf.TensorSpec([20], tf.float32)
    for _, y, weight in (
        next(dataset.as_numpy_iterator()),
        next(balanced_batches(ten, Equal(20), weights="natural")),
    ):
        assert np.bincount(y, weight) / 20 == pytest.approx(np.array(SIZES) / 1327)


@pytest.fixture
def fetched(monkeypatch):
    """The bytes of each request for blocks."""
    sizes, fetch = [], StoredPools.fetch
    monkeypatch.setattr(
        StoredPools, "fetch", lambda pools, at: sizes.append(at["size"].sum()) or fetch(pools, at)
    )
    return sizes


def pool_bytes(pattern):
    return sum(file.size for file in PooledSplits.open(pattern).spans[0].split.pools)


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """12 MB that do not compress, in 4 classes."""
    rng = np.random.default_rng(0)
    records = [record(label=i % 4, id=i, blob=rng.bytes(2000)) for i in range(6000)]
    return without_beam(tmp_path_factory.mktemp("noise"), records, per_class=None).pattern()


@pytest.mark.parametrize("memory_budget", [10**9, 10**6])
def test_a_late_start_reads_only_what_it_needs(noise, fetched, memory_budget):
    late = balanced_batches(noise, Ratios(4, {0: 1}), start_step=10**9, memory_budget=memory_budget)
    ids = [next(late)[0]["id"][:, 0].tolist() for _ in range(5)]
    assert 0 < sum(fetched) < pool_bytes(noise) / 4
    assert ids == take(balanced_input_fn(noise, Ratios(4, {0: 1}), start_step=10**9), 5)[0].tolist()


def test_an_object_store_sends_each_block_about_once(noise, fetched, monkeypatch):
    monkeypatch.setattr("tfx_balance.reading.pools.files.is_local", lambda path: False)
    batches = balanced_batches(noise, Equal(60), memory_budget=6 * 10**6)
    ids = np.concatenate([features["id"] for features, _ in itertools.islice(batches, 400)])
    assert (np.bincount(ids[:, 0]) == 4).all()
    assert sum(fetched) < 1.25 * 4 * pool_bytes(noise)
    del batches
    gc.collect()
    fetched.clear()
    assert sum(len(y) for _, y in eval_batches(noise, 64, memory_budget=6 * 10**6)) == 6000
    assert sum(fetched) < 1.1 * pool_bytes(noise)


def test_a_reader_is_freed_with_its_dataset_unless_another_dataset_still_reads_it(ten):
    for make in (
        lambda: balanced_input_fn(ten, Equal(10), memory_budget=10**5),
        lambda: eval_input_fn(ten, 10),
    ):
        dataset = make()
        expected, reader = take(dataset, 3)[0], weakref.ref(dataset.reader)
        planner = dataset.reader._loader
        del dataset
        planner.shutdown()
        gc.collect()
        assert reader() is None

        variant, spec = tf.data.experimental.to_variant(dataset := make()), dataset.element_spec
        del dataset
        assert (take(tf.data.experimental.from_variant(variant, spec), 3)[0] == expected).all()


def test_a_reader_is_freed_with_an_iterator_that_outlives_its_dataset(ten, monkeypatch):
    readers, open_reader = weakref.WeakSet(), Reader.__init__
    monkeypatch.setattr(
        Reader, "__init__", lambda self, *given: readers.add(self) or open_reader(self, *given)
    )
    for read in (
        functools.partial(balanced_input_fn, ten, Equal(10)),
        functools.partial(eval_input_fn, ten, 10),
    ):
        iterators = [iter(read(memory_budget=10**5).take(9)), iter(dataset := read())]
        assert [len(next(iterator)[1]) for iterator in iterators] == [10, 10]
        del dataset
        assert len(readers) >= 2
        del iterators
    # A thread that is loading ahead holds its reader until it is done.
    for _ in range(100):
        gc.collect()
        if not readers:
            break
        time.sleep(0.1)
    assert not readers


def test_streaming_20_000_classes_from_many_files(tmp_path, monkeypatch):
    shrink(monkeypatch, 10_000)
    template = record(label="000000", id="ABCDEF")
    records = [
        template.replace(b"000000", b"%06d" % (i // 2)).replace(b"ABCDEF", b"%06d" % i) for i in range(40_000)
    ]
    result = without_beam(tmp_path, records)
    assert len(os.listdir(f"{result.root}/balance/pools-train")) > 64
    ids, y = take(balanced_input_fn(result.pattern(), ClassBlocks(32, 2), memory_budget=10**6), 100)
    assert (ids.astype(int) // 2 == y).all()
    check_rounds(y[:, ::2].ravel(), 20_000)


def ids_and_y(batches):
    return np.concatenate(
        [np.zeros((2, 0), int), *([features["id"][:, 0], y] for features, y in batches)], axis=1
    )


@pytest.mark.parametrize("batch_size", [1, 100, 1327, 5000])
def test_eval_is_one_mixed_pass(ten, batch_size):
    dataset = eval_input_fn(ten, batch_size)
    batches = list(dataset.as_numpy_iterator())
    assert len(batches) == len(dataset) == len(eval_batches(ten, batch_size)) == -(-1327 // batch_size)
    assert all(len(y) == batch_size for _, y in batches[:-1])
    ids, y = ids_and_y(batches)
    assert sorted(ids) == list(range(1327))
    assert (CLASS_OF_ID[ids] == y).all()
    assert np.abs(np.bincount(y[:300], minlength=10) - np.array(SIZES) * 300 / 1327).max() < 3
    for again in (dataset.as_numpy_iterator(), eval_batches(ten, batch_size, memory_budget=50_000)):
        assert (ids_and_y(again) == [ids, y]).all()


@pytest.mark.parametrize("workers", [1, 3])
def test_a_pass_in_many_pieces_gives_each_record_to_one_worker(ten, monkeypatch, workers):
    monkeypatch.setattr(passes, "CHUNK_BYTES", 20_000)
    contexts = [tf.distribute.InputContext(workers, worker, workers) for worker in range(workers)]
    shares = [
        ids_and_y(eval_input_fn(ten, 70, input_context=each).as_numpy_iterator())[0] for each in contexts
    ]
    assert sorted(np.concatenate(shares)) == list(range(1327))
    assert {len(share) for share in shares} <= {1327 // workers, 1327 // workers + 1}
    last = eval_batches(ten, 70, worker=workers - 1, workers=workers)
    assert (ids_and_y([last[i] for i in reversed(range(len(last)))][::-1])[0] == shares[-1]).all()


def test_changing_a_numpy_batch_does_not_change_the_next_pass(ten):
    batches = eval_batches(ten, 2000)
    for _ in range(3):
        ((features, y),) = batches
        assert sorted(features["id"][:, 0]) == list(range(1327))
        assert (CLASS_OF_ID[features["id"][:, 0]] == y).all()
        features["id"] *= 0
        y *= 0


def test_a_worker_may_get_nothing_of_a_small_pass(tmp_path):
    dataset = eval_input_fn(
        artifact(tmp_path, {0: 1, 1: 1}), 8, input_context=tf.distribute.InputContext(3, 2, 3)
    )
    assert list(dataset) == []


def test_spans_are_pooled_in_any_order(tmp_path):
    first = artifact(tmp_path / "span-1", {0: 300, 1: 4})
    second = artifact(tmp_path / "span-2", {0: 20, 1: 5, 3: 2}, 1000)
    assert ClassSummary.load(first + second).counts == {0: 320, 1: 9, 3: 2}
    ids, y = take(balanced_input_fn(first + second, Equal(6)), 400)
    assert len(set(ids.ravel())) == 331
    check_cycles([320, 9], y, ids)
    for same in (second + first + first, f"{tmp_path}/span-*/balanced_examples/Split-train/*"):
        assert (take(balanced_input_fn(same, Equal(6), memory_budget=3000), 400)[0] == ids).all()


def test_an_artifact_can_be_moved(ten, tmp_path, monkeypatch):
    shutil.copytree(ten[0].removesuffix("/Split-train/*"), tmp_path / "moved [1]")
    monkeypatch.chdir(tmp_path)
    for moved in ("moved [1]/Split-train/*", tmp_path / "moved [1]" / "Split-train"):
        assert np.array_equal(
            take(balanced_input_fn(moved, Equal(10)), 5), take(balanced_input_fn(ten, Equal(10)), 5)
        )


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{other}/Split-train/*", r"not written by ClassBalancer.* after Transform.*\['balanced_examples'\]"),
        ("{root}/Split-test/*", "no split 'test'. Use one of 'train'"),
        ("{root}/Split-train/data_tfrecord-00000*", "Pass fn_args.train_files as it is"),
        ("{root}-gone/Split-train/*", "does not exist"),
    ],
)
def test_wrong_patterns_are_refused(ten, tmp_path, pattern, message):
    write_examples(tmp_path, {"train": sorted_records({0: 1, 1: 1})})
    with pytest.raises(ArtifactError, match=message):
        balanced_input_fn(
            [pattern.format(root=ten[0].removesuffix("/Split-train/*"), other=tmp_path)], Equal(2)
        )


@pytest.mark.parametrize(
    "arguments",
    [
        {"seed": -1},
        {"start_step": -1},
        {"start_step": 10**12 + 1},
        {"memory_budget": 0},
        {"feature_spec": {}},
        {"feature_spec": {"id": 3}},
        {"feature_spec": {"id": tf.io.FixedLenFeature([1], tf.int32)}},
        {"weights": "equal"},
        {"start_step": tf.Variable(-1)},
    ],
)
def test_wrong_arguments_are_refused(ten, arguments):
    with pytest.raises(BalanceError, match=next(iter(arguments))):
        balanced_input_fn(ten, Equal(10), **arguments)
