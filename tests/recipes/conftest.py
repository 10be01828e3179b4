import pytest

from tests.scripts.conftest import Scripts


@pytest.fixture
def scripts(tmp_path):
    with Scripts(tmp_path) as cluster:
        cluster.env |= {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
        cluster.env["FLWR_TELEMETRY_ENABLED"] = "0"
        yield cluster
