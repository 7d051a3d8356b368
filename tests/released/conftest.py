import pytest

from kube.conftest import control_plane, operator, operator_token  # noqa: F401
from released.releases import RELEASES, Release


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    return Release(request.param, tmp_path_factory.mktemp("release"))
