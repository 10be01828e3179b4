import importlib
import subprocess
import sys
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
    """A coordinator and three workers, for the tests of one file that break nothing."""
    with Cluster(tmp_path_factory.mktemp("shared")) as running:
        running.start_coordinator()
        running.start_workers(3)
        yield running


@pytest.fixture(scope="session")
def api(tmp_path_factory):
    """The public protos' messages and stubs, generated as any Python client would."""
    out = tmp_path_factory.mktemp("protos")
    plugin = f"--plugin=protoc-gen-grpc={ROOT}/.env/bin/grpc_python_plugin"
    protos = sorted((ROOT / "protos/regatta/v1").glob("*.proto"))
    command = ["protoc", f"-I{ROOT}/protos", f"--python_out={out}", f"--grpc_out={out}", plugin]
    subprocess.run([*command, *protos], check=True, timeout=60)
    sys.path.insert(0, str(out))
    names = {}
    for path in (out / "regatta/v1").glob("*.py"):
        names |= vars(importlib.import_module(f"regatta.v1.{path.stem}"))
    return SimpleNamespace(**names)
