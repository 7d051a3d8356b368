import pytest

from cli.commands.conftest import control_plane, editor, no_other_cluster, operator, operator_token, scene, viewer  # noqa: F401
from cli.submission.folders import write


@pytest.fixture
def folder(tmp_path, no_other_cluster):  # noqa: F811
    return write(tmp_path / "project", {"train.py": "print('one')\n"})
