import pytest

from support.apiserver import JOBS
from support.control_plane import shared_control_plane


@pytest.fixture
def server(pytestconfig, tmp_path_factory):
    server = shared_control_plane(pytestconfig, tmp_path_factory)
    yield server
    for namespace in {job["metadata"]["namespace"] for job in server.request("GET", f"{JOBS}/trainingjobs")["items"]}:
        server.request("DELETE", f"{JOBS}/namespaces/{namespace}/trainingjobs")
