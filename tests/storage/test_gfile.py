"""The file layer on a scheme that only TensorFlow knows."""

import uuid

import pytest
import tensorflow as tf

from tests.support.store_contract import Contract
from tfx_balance.storage import files


class TestTensorFlowScheme(Contract):
    @pytest.fixture
    def folder(self):
        folder = f"ram://{uuid.uuid4().hex}"
        yield folder
        files.remove_tree(folder)


def test_tensorflow_has_no_hdfs():
    assert "hdfs" not in tf.io.gfile.get_registered_schemes()
    with pytest.raises(OSError, match="no file system here knows hdfs://"):
        files.exists("hdfs://127.0.0.1/folder")
