"""`--long`, the time limit of the tests that it adds, and the jobs' precision on a GPU."""

import pytest

from tests.cluster.gpus import REAL
from tools.cluster import Cluster

LONG_SECONDS = 3600


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests marked `long`")


def pytest_collection_modifyitems(config, items):
    long = [item for item in items if item.get_closest_marker("long")]
    for item in long:
        item.add_marker(pytest.mark.timeout(LONG_SECONDS))
    if not config.getoption("--long"):
        config.hook.pytest_deselected(items=long)
        items[:] = [item for item in items if item not in long]


@pytest.fixture(scope="session", autouse=True)
def float32_on_a_gpu():
    """The oracles compute in float32, which is a job's default precision only on a CPU."""
    write = Cluster.write

    def write_exact(cluster, job):
        has_precision = "script" not in job.get("model", {})
        return write(cluster, {"precision": "fp32"} | job if has_precision else job)

    with pytest.MonkeyPatch.context() as patch:
        if REAL:
            patch.setattr(Cluster, "write", write_exact)
        yield
