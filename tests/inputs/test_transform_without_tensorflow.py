"""Only TensorFlow can read the graph that says how Transform encoded its output."""

import pytest

from tests.support.records import sorted_records, write_files, write_tfrecords
from tfx_balance import BalanceError, balance, extras


@pytest.mark.skipif(not extras.missing("tfx", "tensorflow"), reason="TensorFlow is installed")
def test_the_refusal_names_the_extra(tmp_path):
    examples = tmp_path / "transformed_examples"
    write_tfrecords(
        examples / "Split-train/transformed_examples-00000-of-00001.gz", sorted_records({0: 5, 1: 5})
    )
    write_files(tmp_path, {"transform_graph/transform_fn/saved_model.pb": b""})
    with pytest.raises(BalanceError, match=r"Transform's output.*pip install 'tfx-balance\[tfx\]'"):
        balance(examples, tmp_path / "out", "label")
