import pytest

from support.apiserver import api_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("apiserver")) as started:
        yield started
