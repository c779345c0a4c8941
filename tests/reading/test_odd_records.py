"""Records with very many names, very long lists or wide integers, through the NumPy readers."""

import tracemalloc

import numpy as np
import pytest

from tests.support.records import record
from tests.support.runs import without_beam
from tfx_balance import BalanceError, Equal, balanced_batches, eval_batches
from tfx_balance.reading import decoded_records
from tfx_balance.records.example_message import SequenceExample


@pytest.mark.parametrize("memory_budget", [1e6, 1e9])
def test_features_that_few_records_have_take_room_only_there(tmp_path, monkeypatch, memory_budget):
    mapped, real = [], decoded_records._mapped
    monkeypatch.setattr(
        decoded_records, "_mapped", lambda *args: mapped.append((made := real(*args)).nbytes) or made
    )
    rng = np.random.default_rng(0)
    written = [{f"n{n}": [i] * (1 + n % 3) for n in rng.integers(1000, size=3).tolist()} for i in range(4000)]
    records = [record(id=i, label=i % 2, **features) for i, features in enumerate(written)]
    pattern = without_beam(tmp_path, records, per_class=None).pattern()
    batches = balanced_batches(pattern, Equal(8), memory_budget=memory_budget)
    taken = [next(batches)[0] for _ in range(2)]
    # The bounds of a list for each record and name would be 64 MB.
    assert 0 < sum(mapped) < 2e6
    for batch in taken:
        for row, number in enumerate(batch["id"].ravel()):
            lengths = {name: batch[f"{name}_length"][row] for name in batch if f"{name}_length" in batch}
            assert {name: batch[name][row, :n].tolist() for name, n in lengths.items() if n} == written[
                number
            ]


def test_padding_that_finds_no_memory_names_pad_to(tmp_path):
    records = [record(label=i % 2, ids=[1] * (i + 1)) for i in range(4)]
    pattern = without_beam(tmp_path, records).pattern()
    # No machine has the memory for this width.
    with pytest.raises(BalanceError, match=r"no memory to pad 4 lists of 'ids'.* pad_to=\{'ids': \.\.\.\}"):
        list(eval_batches(pattern, 4, pad_to={"ids": 2**55}))
    ((features, _),) = eval_batches(pattern, 4, pad_to={"ids": 2})
    assert sorted(features["ids_length"]) == [1, 2, 2, 2]


def test_the_integers_of_feature_lists_keep_all_their_bits(tmp_path):
    messages = [SequenceExample.FromString(record(label=i)) for i in range(2)]
    for message in messages:
        message.feature_lists.feature_list["times"].feature.add().int64_list.value.extend(
            [2**62 + 1, -(2**40)]
        )
    pattern = without_beam(tmp_path, [each.SerializeToString() for each in messages]).pattern()
    ((features, _),) = eval_batches(pattern, 2)
    assert features["times"].tolist() == [[[2**62 + 1, -(2**40)]]] * 2


@pytest.mark.parametrize("in_sequence", [False, True])
def test_a_long_list_is_not_copied_each_time_that_it_is_drawn(tmp_path, in_sequence):
    def made(label, values):
        if not in_sequence:
            return record(label=label, values=values)
        example = SequenceExample.FromString(record(label=label))
        steps = example.feature_lists.feature_list["values"].feature
        for step in (values[:1], values[1:2], values[2:]):
            steps.add().int64_list.value.extend(step)
        return example.SerializeToString()

    records = [made(0, [7, 8, 9]), made(1, list(range(100_000)))]
    pattern = without_beam(tmp_path, records, per_class=None).pattern()
    batches = balanced_batches(pattern, Equal(256), pad_to={"values": 2})
    tracemalloc.start()
    try:
        features, y = next(batches)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert features["values"].reshape(256, 2).tolist() == [[0, 1] if each else [7, 8] for each in y]
    # 128 whole copies would be 100 MB.
    assert peak < 25e6
