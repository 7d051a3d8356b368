import sys

import pytest

from steadystep.contract import env
from support.command_line import steadystep

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    "wrong",
    [
        "--lease=operator",
        "--lease=a/../b",
        "--network-policy-peer=app=steadystep",
        "--topology-key=zone,rack",
        "--topology-key=zone --topology-key=zone",
        "--topology-key=kubernetes.io/hostname --topology-key=rack",
        " ".join(f"--topology-key={key}" for key in "abcde"),
    ],
)
def test_a_flag_of_the_wrong_form_is_named(wrong, monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    outcome = steadystep("operator", *wrong.split())
    assert outcome.code == 2
    assert f"{wrong.partition('=')[0]}:" in outcome.err


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "kopf", None)
    outcome = steadystep("operator")
    assert outcome.code == 2
    assert "steadystep[operator]" in outcome.err


def test_a_namespace_is_a_name_and_not_a_pattern():
    outcome = steadystep("operator", "--namespace", "team-*")
    assert outcome.code == 2
    assert "--namespace" in outcome.err


def test_timeouts_that_cannot_be_read_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    monkeypatch.setenv(env.TIMEOUTS, '{"lease": 0}')
    outcome = steadystep("operator")
    assert (outcome.code, outcome.err) == (2, f"error: {env.TIMEOUTS}: lease: Input should be greater than 0\n")
