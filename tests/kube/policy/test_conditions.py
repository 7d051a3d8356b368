import pytest

from steadystep_operator.api.model import timestamp
from steadystep_operator.api.reasons import Problem
from steadystep_operator.api.status import JobStatus
from steadystep_operator.kube.policy.conditions import MAX_MESSAGE, updated_conditions

pytestmark = pytest.mark.unit


def test_only_a_change_of_status_moves_the_time():
    first = updated_conditions(JobStatus(), {"A": (True, Problem("One")), "B": (True, Problem("One"))}, now=0)
    findings = {"C": (True, Problem("Two")), "B": (False, Problem("Two")), "A": (True, Problem("Two"))}
    second = updated_conditions(JobStatus(conditions=first), findings, now=60)
    assert [(one.type, one.status, one.reason, one.last_transition_time) for one in second] == [
        ("A", "True", "Two", timestamp(0)),
        ("B", "False", "Two", timestamp(60)),
        ("C", "True", "Two", timestamp(60)),
    ]
    assert updated_conditions(JobStatus(conditions=second), {}, now=120) == second


def test_a_long_message_is_cut():
    (condition,) = updated_conditions(JobStatus(), {"A": (True, Problem("One", "x" * 10**5))}, now=0)
    assert len(condition.message) == MAX_MESSAGE
