import ast
import re

from steadystep_operator.api.reasons import ADVICE
from support.apiserver import ROOT
from support.tables import first_column, rows

ALL_IS_WELL = {"Completed", "Granted", "NoneWanted", "OnClaim", "NoneReported"}
ADVISED_BY_CONDITION = {"OffPlan"}


def words_behind(expression, statements):
    """The CamelCase strings in an expression, and in whatever the statements assign to the names in it."""
    assignments = [node for node in statements if isinstance(node, ast.Assign | ast.AugAssign)]
    assignments += [node for node in statements if isinstance(node, ast.For) and isinstance(node.iter, ast.Name)]
    pending, seen = [expression], set()
    while pending:
        for node in ast.walk(pending.pop()):
            if isinstance(node, ast.Constant) and re.fullmatch(r"'(?:[A-Z]+[a-z]+)+'", repr(node.value)):
                yield node.value
            elif isinstance(node, ast.Name) and node.id not in seen:
                seen.add(node.id)
                for one in assignments:
                    targets = one.targets if isinstance(one, ast.Assign) else [one.target]
                    if any(getattr(part, "id", None) == node.id for target in targets for part in ast.walk(target)):
                        pending.append(one.iter if isinstance(one, ast.For) else one.value)


def reasons_in_the_source():
    for path in (ROOT / "operator/steadystep_operator/kube").rglob("*.py"):
        module = ast.parse(path.read_text())
        for definition in module.body:
            for node in ast.walk(definition):
                is_problem = isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Problem"
                if is_problem and not isinstance(node.args[0], ast.Attribute):  # that passes a reason on
                    yield from words_behind(node.args[0], [*module.body, *ast.walk(definition)])


def test_every_reason_that_the_operator_gives_has_advice():
    reasons = set(reasons_in_the_source())
    assert {"BackOff", "OOMKilled", "StepLogFailed", "AgentSilent", "ServiceRefused"} < reasons, "the search works"
    assert reasons - ALL_IS_WELL - ADVISED_BY_CONDITION - set(ADVICE) == set()


def test_so_has_every_reason_in_the_operators_manual():
    assert set(first_column("operator.md", "`reason`")) - ALL_IS_WELL - set(ADVICE) == set()


def test_the_troubleshooting_page_gives_the_same_advice():
    table = rows("troubleshooting.md", "Reason")
    assert {reason: advice for names, advice in table for reason in re.findall(r"`(\w+)`", names)} == ADVICE
