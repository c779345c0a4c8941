"""The features and the y that the input functions give, with or without a schema."""

import dataclasses
import json

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx.types import standard_artifacts

from tests.support.components import balance
from tests.support.fixtures import FORMAT_1
from tests.support.records import record
from tests.support.runs import without_beam
from tests.support.wire import field
from tfx_balance import (
    BalanceError,
    ClassSummary,
    Episodes,
    Equal,
    Tempered,
    balanced_batches,
    balanced_input_fn,
    eval_batches,
    eval_input_fn,
)
from tfx_balance.artifact import features, format_1
from tfx_balance.artifact.features import Feature
from tfx_balance.reading import feature_specs
from tfx_balance.records.values import FeatureProfile

Fixed, VarLen, Ragged = tf.io.FixedLenFeature, tf.io.VarLenFeature, tf.io.RaggedFeature

RECORDS = [
    record(
        label=i % 2,
        id=i,
        box=[1.0, 2.0, 3.0, float(i)],
        blob=b"\0%d\0" % i,
        words=["w"] * (i % 3),
        rare=i or None,
    )
    for i in range(12)
]


@pytest.mark.parametrize("memory_budget", [1, 10**9])
def test_every_kind_of_feature_parses_with_static_shapes(tmp_path, memory_budget):
    pattern = without_beam(tmp_path, [*RECORDS, record(other=1)]).pattern()
    spec = ClassSummary.load(pattern).feature_spec
    assert {name: spec[name] for name in ("id", "box", "blob", "words", "rare")} == {
        "id": Fixed([1], tf.int64),
        "box": Fixed([4], tf.float32),
        "blob": Fixed([1], tf.string),
        "words": VarLen(tf.string),
        "rare": VarLen(tf.int64),
    }
    assert "label" not in spec
    for given in (None, {name: spec[name] for name in ("id", "box", "blob")}):
        dataset = balanced_input_fn(pattern, Equal(12), feature_spec=given, memory_budget=memory_budget)
        assert dataset.cardinality() == tf.data.INFINITE_CARDINALITY
        assert dataset.element_spec[0]["box"] == tf.TensorSpec([12, 4], tf.float32)
        assert given or dataset.element_spec[0]["words"].shape.as_list() == [12, None]
        assert dataset.element_spec[1] == tf.TensorSpec([12], tf.int64)
        for batch, y in (next(iter(dataset)), next(iter(eval_input_fn(pattern, 12, feature_spec=given)))):
            ids = batch["id"].numpy()[:, 0]
            assert (y.numpy() == ids % 2).all()
            assert (batch["box"].numpy()[:, 3] == ids).all()
            assert batch["blob"].numpy()[:, 0].tolist() == [b"\0%d\0" % i for i in ids]
            assert (
                given or (tf.RaggedTensor.from_sparse(batch["words"]).row_lengths().numpy() == ids % 3).all()
            )


def schema_artifact(folder, text):
    artifact = standard_artifacts.Schema()
    artifact.uri = str(folder / "schema")
    (folder / "schema").mkdir()
    (folder / "schema" / "schema.pbtxt").write_text(text)
    return artifact


def test_a_schema_sets_shapes_and_leaves_features_out(tmp_path):
    text = """
    feature { name: "label" type: INT }
    feature { name: "box" type: FLOAT presence { min_fraction: 1 } shape { dim { size: 2 } dim { size: 2 } } }
    feature { name: "id" type: INT }
    feature { name: "blob" type: BYTES value_count { min: 1 max: 3 } }
    """
    pattern = balance(tmp_path, RECORDS, schema=schema_artifact(tmp_path, text)).pattern()
    expected = {"box": Fixed([2, 2], tf.float32), "id": Fixed([1], tf.int64), "blob": VarLen(tf.string)}
    assert ClassSummary.load(pattern).feature_spec == expected
    assert next(iter(balanced_input_fn(pattern, Equal(4))))[0]["box"].shape == (4, 2, 2)


@pytest.mark.parametrize(
    "feature", ['name: "id" type: FLOAT', 'name: "gone" type: INT presence { min_fraction: 1 } shape {}']
)
def test_the_schema_of_other_examples_is_refused(tmp_path, feature):
    with pytest.raises(BalanceError, match=r"The schema has feature .* post_transform_schema"):
        balance(tmp_path, RECORDS, schema=schema_artifact(tmp_path, f"feature {{ {feature} }}"))


SEEN = {
    "label": FeatureProfile("int64", 9, 1, 1),
    "i": FeatureProfile("int64", 9, 1, 3),
    "j": FeatureProfile("int64", 9, 1, 3),
    "v": FeatureProfile("float32", 9, 1, 3),
    "w": FeatureProfile("float32", 5, 1, 1),
    "steps": FeatureProfile("string", 9, 1, 4, in_sequence=True),
}
INDEXED = """
feature { name: "i" type: INT int_domain { min: 0 max: 9 } }
feature { name: "j" type: INT int_domain { min: 0 max: 4 } }
feature { name: "v" type: FLOAT }
"""
SPARSE = 'sparse_feature {{ name: "{}" index_feature {{ name: "{}" }} value_feature {{ name: "{}" }} }}'
TENSOR = """tensor_representation_group {{ key: "" value {{ tensor_representation {{ key: "t" value {{ {} }} }} }} }}"""
LISTS = {"i": VarLen(tf.int64), "j": VarLen(tf.int64), "v": VarLen(tf.float32)}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            INDEXED + SPARSE.format("s", "i", "v"),
            {"s": tf.io.SparseFeature(["i"], "v", tf.float32, [10]), "j": LISTS["j"]},
        ),
        (
            INDEXED + SPARSE.format("s", "i", "v") + SPARSE.format("r", "i", "j"),
            {
                "s": tf.io.SparseFeature(["i"], "v", tf.float32, [10]),
                "r": tf.io.SparseFeature(["i"], "j", tf.int64, [10]),
            },
        ),
        (INDEXED.replace("min: 0", "min: 1") + SPARSE.format("s", "i", "v"), LISTS),
        (
            INDEXED + 'weighted_feature { name: "x" feature { step: "i" } weight_feature { step: "v" } }',
            LISTS,
        ),
        (
            INDEXED
            + TENSOR.format(
                "sparse_tensor { dense_shape { dim { size: 10 } dim { size: 5 } } "
                'index_column_names: ["i", "j"] value_column_name: "v" }'
            ),
            {"t": tf.io.SparseFeature(["i", "j"], "v", tf.float32, [10, 5])},
        ),
        (
            INDEXED
            + TENSOR.format('ragged_tensor { feature_path { step: "v" } partition { row_length: "i" } }'),
            {"t": Ragged(tf.float32, "v", [Ragged.RowLengths("i")], tf.int64), "j": LISTS["j"]},
        ),
        (
            'feature { name: "w" type: FLOAT }'
            + TENSOR.format('dense_tensor { column_name: "w" shape {} default_value { float_value: 2 } }'),
            {"w": Fixed([], tf.float32, 2.0)},
        ),
        (
            'feature { name: "label" type: INT }'
            + TENSOR.format('ragged_tensor { feature_path { step: "label" } }'),
            {},
        ),
        (
            'feature { name: "v" type: FLOAT } represent_variable_length_as_ragged: true',
            {"v": Ragged(tf.float32, "v", row_splits_dtype=tf.int64)},
        ),
        ('feature { name: "v" type: FLOAT float_domain { is_categorical: true } }', {"v": LISTS["v"]}),
        ('feature { name: "i" type: INT bool_domain {} } feature { name: "v" }', {"i": LISTS["i"]}),
        ('feature { name: "t" type: BYTES natural_language_domain {} }', {"t": VarLen(tf.string)}),
        (
            'feature { name: "w" type: FLOAT shape {} presence { min_fraction: 0.5 } }',
            {"w": VarLen(tf.float32)},
        ),
        ('feature { name: "v" type: FLOAT deprecated: true }', {}),
        (
            'feature { name: "x" type: INT shape {} presence { min_fraction: 1 } in_environment: "SERVING" }',
            {},
        ),
        (
            'feature { name: "##SEQUENCE##" type: STRUCT struct_domain { feature { name: "steps" type: BYTES } } }',
            {},
        ),
    ],
)
def test_every_kind_of_feature_that_a_schema_can_have_is_described_and_stored(text, expected):
    described = features.describe(SEEN, 9, "label", text_format.Parse(text, schema_pb2.Schema()))
    assert described.pop("steps") == Feature("ragged", "string", in_sequence=True)
    stored = json.loads(json.dumps({name: dataclasses.asdict(each) for name, each in described.items()}))
    assert {
        name: feature_specs.to_tensorflow(Feature.decode(fields)) for name, fields in stored.items()
    } == expected


def test_every_kind_of_feature_that_format_1_stored_is_read():
    def dtype(name):
        return {"kind": "DType", "name": name}

    text = {"kind": "FixedLenFeature", "shape": [], "dtype": dtype("string")}
    sparse = {"kind": "SparseFeature", "index_key": ["i"], "value_key": "v", "dtype": dtype("float32")}
    ragged = {
        "kind": "RaggedFeature",
        "dtype": dtype("int64"),
        "value_key": "v",
        "row_splits_dtype": dtype("int64"),
    }
    stored = [
        {**text, "default_value": {"kind": "bytes", "hex": "ff"}},
        {"kind": "VarLenFeature", "dtype": dtype("int64")},
        {**sparse, "size": [100], "already_sorted": True},
        {
            **ragged,
            "partitions": [{"kind": "RowLengths", "key": "n"}, {"kind": "UniformRowLength", "length": 2}],
        },
    ]
    found = [Feature.decode(format_1._feature(each)) for each in stored]
    assert list(map(feature_specs.to_tensorflow, found)) == [
        Fixed([], tf.string, b"\xff"),
        VarLen(tf.int64),
        tf.io.SparseFeature(["i"], "v", tf.float32, [100], already_sorted=True),
        Ragged(tf.int64, "v", [Ragged.RowLengths("n"), Ragged.UniformRowLength(2)], tf.int64),
    ]
    with pytest.raises(BalanceError, match="format 1 does not store"):
        feature_specs.filled("x", found[1])
    assert ClassSummary.load(FORMAT_1 / "Split-train").spec(["id"], fill_missing=True) == {
        "id": Fixed([1], tf.int64)
    }


TABLE = [
    record(
        label=i % 2,
        id=i,
        no=[],
        fare=[float(i)] if i % 3 else [],
        company=f"c{i}" if i % 4 else None,
        tokens=list(range(200, 200 + i % 5)),
        at=list(range(i % 5)),
        lengths=[1] * (i % 5),
    )
    for i in range(20)
]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return without_beam(tmp_path_factory.mktemp("table"), TABLE).pattern()


def plain(value):
    if isinstance(value, tf.SparseTensor):
        return [part.numpy().tolist() for part in (value.indices, value.values, value.dense_shape)]
    return value.to_list() if isinstance(value, tf.RaggedTensor) else value.numpy().tolist()


@pytest.mark.parametrize("memory_budget", [1, 10**9])
@pytest.mark.parametrize(
    "spec",
    [
        {
            "company": VarLen(tf.string),
            "fare": VarLen(tf.float32),
            "tokens": Ragged(tf.int64),
            "no": VarLen(tf.int64),
        },
        {"tokens": VarLen(tf.int64), "no": VarLen(tf.int64), "at": VarLen(tf.int64)},
        {"tokens": Ragged(tf.int64), "at": Ragged(tf.int64), "renamed": Ragged(tf.int64, "tokens")},
        {
            "company": Fixed([], tf.string, "none"),
            "renamed": Ragged(tf.int64, "id", row_splits_dtype=tf.int64),
            "fare": tf.io.FixedLenSequenceFeature([], tf.float32, allow_missing=True, default_value=-1.0),
            "sparse": tf.io.SparseFeature("at", "at", tf.int64, 5),
            "nested": Ragged(tf.int64, "tokens", [Ragged.RowLengths("lengths")]),
        },
    ],
)
def test_batches_are_what_tensorflow_parses(table, spec, memory_budget):
    arguments = {"feature_spec": {"id": Fixed([], tf.int64), **spec}, "memory_budget": memory_budget}
    for batch, _ in (
        *balanced_input_fn(table, Equal(6), **arguments).take(12),
        *eval_input_fn(table, 7, **arguments),
    ):
        parsed = tf.io.parse_example([TABLE[i] for i in batch.pop("id").numpy()], spec)
        assert {name: plain(each) for name, each in batch.items()} == {
            name: plain(each) for name, each in parsed.items()
        }
        assert all(
            each.row_splits.dtype == parsed[n].row_splits.dtype for n, each in batch.items() if n == "renamed"
        )


def test_streaming_leaves_lists_to_tensorflow_and_changes_neither_shapes_nor_values(table):
    spec = {
        "id": Fixed([1], tf.int64),
        "company": Ragged(tf.string),
        "tokens": VarLen(tf.int64),
        # Some records have an empty list here, which TensorFlow's parser would refuse.
        "fare": Fixed([1], tf.float32, [-1.0]),
    }
    held, streamed = (
        balanced_input_fn(table, Equal(6), feature_spec=spec, memory_budget=b) for b in (1e9, 1)
    )
    assert (list(held.reader.columns.features), list(streamed.reader.columns.features)) == (
        list(spec),
        ["fare"],
    )
    assert held.element_spec == streamed.element_spec
    for (ours, _), (theirs, _) in zip(held.take(12), streamed.take(12), strict=True):
        assert [plain(ours[name]) for name in spec] == [plain(theirs[name]) for name in spec]


def test_a_layout_that_tensorflow_misreads_is_streamed_as_it_is_held(tmp_path):
    packed_twice = field(0x1A, field(0x0A, b"\x05") + field(0x0A, b"\x06"))
    odd = field(0x0A, field(0x0A, field(0x0A, b"i") + field(0x12, packed_twice)))
    pattern = without_beam(tmp_path, [record(label=0, i=[7]), record(label=1) + odd]).pattern()
    ((batch, _),) = eval_input_fn(pattern, 2)
    assert sorted(batch["i"].values.numpy()) == [5, 6, 7]


def test_large_records_are_not_carried_whole_for_one_small_list(tmp_path):
    records = [record(label=i % 2, image=bytes([i]) * 100_000, tokens=[i] * (1 + i % 3)) for i in range(20)]
    pattern = without_beam(tmp_path, records).pattern()
    readers = [eval_input_fn(pattern, size, feature_spec=["tokens"]).reader for size in (2, 512)]
    assert [reader.columns.whole_record for reader in readers] == [True, False]


def test_the_label_is_never_among_the_features(table):
    spec = {"id": Fixed([1], tf.int64), "label": Fixed([1], tf.int64)}
    for choice in (spec, list(spec)):
        for read in (balanced_input_fn, balanced_batches):
            assert list(next(iter(read(table, Equal(2), feature_spec=choice)))[0]) == ["id"]
        assert list(next(iter(eval_input_fn(table, 2, feature_spec=choice)))[0]) == ["id"]


def test_what_is_missing_or_empty_is_filled_in(table):
    spec = ClassSummary.load(table).spec(["id", "fare", "company", "tokens"], fill_missing=True)
    assert spec == {
        "id": Fixed([1], tf.int64),
        "fare": Fixed([1], tf.float32, [0.0]),
        "company": Fixed([1], tf.string, [b""]),
        "tokens": VarLen(tf.int64),
    }
    del spec["tokens"]
    for batch, _ in (
        next(eval_input_fn(table, 20, feature_spec=spec).as_numpy_iterator()),
        eval_batches(table, 20, feature_spec=list(spec), fill_missing=True)[0],
    ):
        ids = batch["id"][:, 0]
        assert batch["fare"][:, 0].tolist() == [i if i % 3 else 0 for i in ids]
        assert batch["company"][:, 0].tolist() == [b"c%d" % i if i % 4 else b"" for i in ids]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"fare": Fixed([1], tf.float32)}, r"'fare' has 0 values.*spec\(fill_missing=True\)"),
        (
            {"tokens": Fixed([1], tf.int64, [0])},
            "'tokens' has [234] values in a record, and the feature spec needs 1",
        ),
        ({"fare": VarLen(tf.int64)}, "do not fit the feature spec.*fare"),
        (["fair"], "no feature 'fair'. The features are 'at', "),
    ],
)
def test_a_spec_that_does_not_fit_is_refused(table, spec, message):
    with pytest.raises(BalanceError, match=message):
        balanced_input_fn(table, Equal(2), feature_spec=spec)


@pytest.mark.parametrize(("pad_to", "widths"), [(None, {1, 2, 4}), ({"tokens": 3}, {3})])
def test_numpy_lists_come_padded_with_their_lengths(table, pad_to, widths):
    batches, seen = balanced_batches(table, Equal(2), feature_spec=["id", "tokens"], pad_to=pad_to), set()
    for batch, _ in (next(batches) for _ in range(60)):
        seen.add(width := batch["tokens"].shape[1])
        lengths = np.minimum(batch["id"][:, 0] % 5, width)
        assert batch["tokens_length"].tolist() == lengths.tolist()
        assert batch["tokens"].tolist() == [[*range(200, 200 + n), *[0] * (width - n)] for n in lengths]
    assert seen == widths
    assert list(next(balanced_batches(table, Equal(2), feature_spec=["tokens"], lengths=False))[0]) == [
        "tokens"
    ]
    with pytest.raises(BalanceError, match="pad_to names 'id'"):
        balanced_batches(table, Equal(2), pad_to={"id": 3})


def sequence(i):
    example = tf.train.SequenceExample.FromString(record(label=i % 2, id=i))
    for step in range(i % 4):
        example.feature_lists.feature_list["frames"].feature.add().float_list.value.extend([i, step])
        example.feature_lists.feature_list["words"].feature.add().bytes_list.value.extend([b"w"] * step)
    return example.SerializeToString()


def test_sequence_examples(tmp_path):
    pattern = without_beam(tmp_path, list(map(sequence, range(12)))).pattern()
    given = {
        "id": Fixed([1], tf.int64),
        "frames": tf.io.FixedLenSequenceFeature([2], tf.float32, allow_missing=True),
    }
    batch, y = next(iter(balanced_input_fn(pattern, Equal(12))))
    ids = batch["id"].numpy()[:, 0]
    frames = [[[i, step] for step in range(i % 4)] for i in ids]
    padded = [each + [[0, 0]] * (4 - len(each)) for each in frames]
    assert (y.numpy() == ids % 2).all()
    assert batch["frames"].to_list() == frames
    assert batch["words"].to_list() == [[[b"w"] * step for step in range(i % 4)] for i in ids]
    dense = next(iter(balanced_input_fn(pattern, Equal(12), feature_spec=given)))[0]["frames"]
    assert dense.numpy().tolist() == [each[:3] for each in padded]

    batch, _ = next(balanced_batches(pattern, Equal(12)))
    assert batch["frames"].tolist() == padded
    assert (batch["frames_length"] == ids % 4).all()
    assert batch["words_step_length"].tolist() == [[step * (step < i % 4) for step in range(4)] for i in ids]
    assert next(balanced_batches(pattern, Equal(12), pad_to={"frames": 2}))[0]["frames"].tolist() == [
        each[:2] for each in padded
    ]


def all_four(pattern, recipe):
    """The ids and the y of a batch from each input function."""
    for batch, y in (
        next(balanced_input_fn(pattern, recipe).as_numpy_iterator()),
        next(balanced_batches(pattern, recipe, memory_budget=1)),
        next(eval_input_fn(pattern, 1000).as_numpy_iterator()),
        eval_batches(pattern, 1000)[0],
    ):
        yield batch["id"][:, 0], y


def test_with_attributes_y_is_the_label_and_the_strata_are_drawn(tmp_path):
    records = [
        record(id=i, label="high" if i % 5 == 0 else "low", sex="F" if i % 7 == 0 else "M")
        for i in range(200)
    ]
    pattern = without_beam(tmp_path, records, attributes=["sex"]).pattern()
    for ids, y in all_four(pattern, Equal(128)):
        assert (y == (ids % 5 > 0)).all()
        assert len(ids) == 200 or np.bincount(2 * y + (ids % 7 > 0)).tolist() == [32] * 4


@pytest.mark.parametrize("number", [int, float])
def test_with_bins_y_is_the_number(tmp_path, number):
    records = [record(id=i, label=number(i * i / 8)) for i in range(60)]
    pattern = without_beam(tmp_path, records, bins=4).pattern()
    numbers = np.array([number(i * i / 8) for i in range(60)], np.float32)
    for ids, y in all_four(pattern, Equal(16)):
        assert (y.dtype, y.tolist()) == (np.float32, numbers[ids].tolist())
    _, y, weight = next(iter(balanced_input_fn(pattern, Equal(60), weights="natural").batch(400)))
    assert np.average(y, weights=weight) == pytest.approx(numbers.mean(), rel=0.01)
    assert next(balanced_batches(pattern, Episodes(2, 1, 1)))[1].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("stored", "arguments", "columns"),
    [
        (lambda has: np.flatnonzero(has).tolist() * 2, {}, [0, 1, 2]),
        (lambda has: ["abc"[k] for k in np.flatnonzero(has)], {"classes": ["c", "b", "a"]}, [2, 1, 0]),
        (lambda has: has.astype(float).tolist(), {"one_hot": True}, [0, 1, 2]),
        (lambda has: np.where(has, 1.0, np.nan).tolist(), {"one_hot": True}, [0, 1, 2]),
    ],
    ids=["integers", "strings", "multi-hot", "multi-hot with NaN"],
)
def test_with_several_labels_y_is_multi_hot(tmp_path, stored, arguments, columns):
    has = np.arange(1, 61)[:, None] % [2, 3, 7] == 0
    records = [record(id=i, label=stored(row)) for i, row in enumerate(has)]
    pattern = without_beam(tmp_path, records, multi_label=True, **arguments).pattern()
    assert balanced_input_fn(pattern, Equal(8)).element_spec[1] == tf.TensorSpec([8, 3], tf.float32)
    for ids, y in all_four(pattern, Tempered(30, 0.5)):
        assert (y.dtype, y.tolist()) == (np.float32, has[ids][:, columns].tolist())


def test_y_is_whole_where_a_feature_is_made_of_the_label(tmp_path):
    records = [record(id=i, label=np.eye(300, dtype=int)[(3, 299)[i % 2]].tolist()) for i in range(8)]
    pattern = without_beam(tmp_path, records, multi_label=True, one_hot=True, per_class=None).pattern()
    spec = {"rows": tf.io.RaggedFeature(tf.int64, "label", [tf.io.RaggedFeature.UniformRowLength(3)])}
    _, y = eval_batches(pattern, 8, feature_spec={**spec, "id": tf.io.FixedLenFeature([], tf.int64)})[0]
    assert sorted(y.argmax(axis=1)) == [3] * 4 + [299] * 4


def test_a_feature_cannot_be_read_as_two_types(tmp_path):
    pattern = without_beam(tmp_path, [record(id=i, label=i % 2) for i in range(8)]).pattern()
    spec = {"as floats": tf.io.RaggedFeature(tf.float32, "id"), "id": tf.io.VarLenFeature(tf.int64)}
    with pytest.raises(BalanceError, match="'id' as both float32 and int64"):
        eval_input_fn(pattern, 8, feature_spec=spec)


def test_a_class_that_no_integer_spells_keeps_its_column(tmp_path):
    records = [record(id=i, label=[1, 2][: 1 + i % 2]) for i in range(20)]
    pattern = without_beam(
        tmp_path, records, multi_label=True, classes=[1, "other", 2], per_class=None
    ).pattern()
    for ids, y in all_four(pattern, Tempered(10, 1)):
        assert y.tolist() == [[1, 0, i % 2] for i in ids]


@pytest.mark.parametrize("largest", [255, 256, 2**16, 2**32 - 1, 2**32, -1])
@pytest.mark.parametrize("memory_budget", [1e9, 1])
def test_lists_of_integers_come_back_whole_however_wide_one_span_has_them(tmp_path, largest, memory_budget):
    written = {i: [i, 3][: 1 + i % 2] for i in range(40)} | {39: [largest, 0]}
    patterns = [
        without_beam(tmp_path / str(ids), [record(id=i, label=i % 2, v=written[i]) for i in ids]).pattern()[0]
        for ids in (range(20), range(20, 40))
    ]
    features, _ = next(balanced_batches(patterns, Equal(40), memory_budget=memory_budget))
    rows = zip(features["id"].ravel().tolist(), features["v"].tolist(), features["v_length"], strict=True)
    assert features["v"].dtype == np.int64
    assert {i: values[:length] for i, values, length in rows} == written
