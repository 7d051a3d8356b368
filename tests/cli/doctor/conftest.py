from kube.conftest import control_plane, operator, operator_token, scene  # noqa: F401
