import importlib
from types import SimpleNamespace

import pytest
import torch

from tools.cluster import Cluster
from tools.network import Network, why_unavailable
from tools.processes import ROOT

# As the workers have. The oracle then competes less with them, and rounds as they do.
torch.set_num_threads(1)


@pytest.fixture
def cluster(tmp_path):
    """No process has been started yet."""
    with Cluster(tmp_path) as fresh:
        yield fresh


@pytest.fixture
def network():
    if reason := why_unavailable():
        pytest.skip(reason)
    with Network() as fresh:
        yield fresh


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A coordinator and three workers, for the tests of one file that break nothing. Their
    data is small, and their messages may quote it."""
    with Cluster(tmp_path_factory.mktemp("shared")) as running:
        running.start_coordinator()
        running.start_workers(3, "--min-rows=0")
        yield running


@pytest.fixture(scope="session")
def api():
    """The public protos' messages and stubs, as the Python package has them."""
    names = {}
    for path in (ROOT / "clients/python/src/regatta/v1").glob("*_pb2*.py"):
        names |= vars(importlib.import_module(f"regatta.v1.{path.stem}"))
    return SimpleNamespace(**names)
