import pytest

from steadystep_operator.allocation.eligibility import exclusion
from steadystep_operator.allocation.snapshot import Constraints, Node, Requirement, Taint, Toleration

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("requirement", "matches"),
    [
        (Requirement("zone", "In", ("a", "b")), True),
        (Requirement("zone", "NotIn", ("a",)), False),
        (Requirement("absent", "NotIn", ("a",)), True),
        (Requirement("zone", "Exists"), True),
        (Requirement("zone", "DoesNotExist"), False),
        (Requirement("memory", "Gt", ("9",)), True),
        (Requirement("memory", "Lt", ("80",)), False),
        (Requirement("zone", "Gt", ("1",)), False),
        (Requirement("metadata.name", "In", ("n",), on_name=True), True),
    ],
)
def test_node_affinity(requirement, matches):
    node = Node("n", {}, labels={"zone": "a", "memory": "80"})
    assert (exclusion(node, Constraints(terms=((), (requirement,)))) is None) == matches


@pytest.mark.parametrize(
    ("toleration", "tolerated"),
    [
        (Toleration(operator="Exists"), True),
        (Toleration("team", value="a"), True),
        (Toleration("team", value="b"), False),
        (Toleration("team", "Exists", effect="NoExecute"), False),
    ],
)
def test_taints(toleration, tolerated):
    node = Node("n", {}, taints=(Taint("team", "a"), Taint("busy", effect="PreferNoSchedule")))
    assert (exclusion(node, Constraints(tolerations=(toleration,))) is None) == tolerated
