import os

# Set before TensorFlow and Google's client libraries load, so that none looks for a cloud metadata server.
os.environ.update(NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true", TF_CPP_MIN_LOG_LEVEL="3")

import hypothesis
import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.imports import needs_tfx  # noqa: E402
from tests.support.sizes import shrink  # noqa: E402
from tfx_balance.reading.budget import LEAST_SEGMENT_MEGABYTES  # noqa: E402

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--core", action="store_true", help="leave out the test files that import a framework")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--core") and collection_path.match("test_*.py") and needs_tfx(collection_path):
        return True
    return None


@pytest.fixture(autouse=True, scope="session")
def small_pieces():
    """Lets a small `memory_budget` cut the tests' small artifacts into many pieces."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tfx_balance.reading.budget.LEAST_SEGMENT_MEGABYTES", 0)
        yield


@pytest.fixture
def real_segments(monkeypatch):
    """Undoes `small_pieces`, so that a reader's segments are as large as a user's."""
    monkeypatch.setattr("tfx_balance.reading.budget.LEAST_SEGMENT_MEGABYTES", LEAST_SEGMENT_MEGABYTES)


@pytest.fixture
def small_tasks(monkeypatch):
    """Makes a few hundred records fill many tasks, pool files and shards, and pass through relays."""
    shrink(monkeypatch, 4000, 8)
