"""The code of the pages that need a framework, with all the components that they define in one real pipeline."""

import functools
import types

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx import v1 as tfx
from tfx.dsl.components.base.base_node import BaseNode

from tests.support.components import outputs_in, run_pipeline
from tests.support.docs import given_records, pages_with_code, run_page, trainer_module
from tests.support.imports import ROOT
from tests.support.records import record, write_files, write_tfrecords
from tests.support.runs import without_beam
from tfx_balance import ClassSummary, balance

PAGES = pages_with_code(in_the_core=False)

# Transform's schema likewise gives a scalar the shape (), and a list of one value (1,).
SCHEMA = """
    feature { name: "x" type: FLOAT shape {} presence { min_fraction: 1 } }
    feature { name: "noise" type: INT shape { dim { size: 1 } } presence { min_fraction: 1 } }
    feature { name: "label" type: INT shape {} presence { min_fraction: 1 } }
"""


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    """The names that the pages take for granted."""
    folder = tmp_path_factory.mktemp("given")
    write_tfrecords(folder / "data/records.gz", given_records())
    module_file = folder / "user.py"
    module_file.write_text((ROOT / "tests/modules/user_code.py").read_text() + trainer_module())
    photos = [f"{split}/{label}/{i}.png" for split in ("train", "eval") for label in "ab" for i in range(5)]
    write_files(folder / "photos", {path: path.encode() for path in photos})

    example_gen = tfx.components.ImportExampleGen(str(folder / "data"))
    statistics_gen = tfx.components.StatisticsGen(example_gen.outputs["examples"])
    schema_gen = tfx.components.SchemaGen(statistics_gen.outputs["statistics"])
    transform = tfx.components.Transform(
        example_gen.outputs["examples"], schema_gen.outputs["schema"], str(module_file)
    )
    return {
        "example_gen": example_gen,
        "statistics_gen": statistics_gen,
        "schema_gen": schema_gen,
        "transform": transform,
        "module_file": str(module_file),
        "photos": folder / "photos/train",
        "split_photos": folder / "photos",
        "train_files": without_beam(folder / "artifact", given_records()).pattern(),
    }


@pytest.fixture(scope="module")
def names_of(given):
    """Runs a page's code once, whichever test asks first."""
    return functools.cache(lambda page: run_page(page, given))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_prints_what_the_page_shows(page, names_of):
    names_of(page)


def test_the_components_of_all_pages_run(given, names_of, tmp_path):
    defined = [
        node.with_id(f"{page.stem}-{name}")
        for page in PAGES
        for name, node in names_of(page).items()
        if isinstance(node, BaseNode)
    ]
    run_pipeline([*(node for node in given.values() if isinstance(node, BaseNode)), *defined], tmp_path)
    for node in defined:
        for name in node.outputs if type(node).__module__.startswith("tfx_balance") else ():
            assert any(outputs_in(tmp_path, node.id, name)[0].iterdir())
    assert list(outputs_in(tmp_path, "README-trainer", "model")[0].glob("*/saved_model.pb"))
    assert list(outputs_in(tmp_path, "README-evaluator", "blessing")[0].glob("*BLESSED"))


@pytest.mark.parametrize(
    ("schema", "shape", "names"),
    [(None, [1], [b"ok", b"bad"]), (SCHEMA, [], [1, 2])],
    ids=["inferred", "given"],
)
def test_the_trainer_module_exports_classes_and_true_probabilities(schema, shape, names, tmp_path):
    """Two unit Gaussians, far from 0, with a tenth of the records in the second."""
    rng, label = np.random.default_rng(0), (np.arange(20_000) % 10 == 0).astype(int)
    table = pd.DataFrame({"x": rng.normal(50 + 2 * label), "noise": rng.integers(5, size=len(label))})
    schema = schema and text_format.Parse(schema, schema_pb2.Schema())
    result = balance(
        table.assign(label=[names[i] for i in label]), tmp_path / "balanced", "label", schema=schema
    )
    spec = ClassSummary.load(result.files("train")).spec(fill_missing=True)
    assert (list(spec["x"].shape), list(spec["noise"].shape)) == (shape, [1])

    keras.utils.set_random_seed(0)
    exec(trainer_module(), module := {})
    module["run_fn"](
        types.SimpleNamespace(
            train_files=result.files("train"),
            eval_files=result.files("eval"),
            model_run_dir=str(tmp_path),
            serving_model_dir=str(tmp_path / "model"),
        )
    )
    x = table["x"].to_numpy()[:4000]
    served = tf.saved_model.load(str(tmp_path / "model"))
    found = served.signatures["serving_default"](
        examples=tf.constant([record(x=each, noise=1) for each in x])
    )
    rare = found["all_classes"].numpy()[0].tolist().index(names[1])
    truth = 1 / (1 + 9 * np.exp(2 - 2 * (x - 50)))
    # Without the offsets, the error would be about 0.18.
    assert np.abs(found["probabilities"][:, rare] - truth).mean() < 0.03
    # With equal classes the boundary is halfway, at 51. The highest probability would move it to 52.1.
    assert np.mean(found["class"].numpy() == np.where(x > 51, names[1], names[0])) > 0.95
