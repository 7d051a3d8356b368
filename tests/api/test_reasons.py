import ast
import re

import pytest

from steadystep_operator.api.reasons import ADVICE, Reason
from support.apiserver import ROOT
from support.tables import first_column, rows

pytestmark = pytest.mark.unit

ALL_IS_WELL = {"Completed", "Granted", "NoneWanted", "OnClaim", "InObjectStore", "NoneReported"}
ADVISED_BY_CONDITION = {"OffPlan"}


def test_the_operator_spells_no_reason_out_anywhere_else():
    modules = [ast.parse(path.read_text()) for path in (ROOT / "operator").rglob("*.py")]
    calls = [node for module in modules for node in ast.walk(module) if isinstance(node, ast.Call)]
    reasons = [call.args[0] for call in calls if getattr(call.func, "id", None) == "Problem"]
    assert "Reason.AGENT_SILENT" in map(ast.unparse, reasons), "the search works"
    assert [ast.unparse(one) for one in reasons if re.match("'|.* (else|or) '", ast.unparse(one))] == []


def test_every_reason_that_the_operator_gives_has_advice():
    assert set(Reason) - set(ADVICE) == ALL_IS_WELL | ADVISED_BY_CONDITION


def test_so_has_every_reason_in_the_operators_manual():
    assert set(first_column("operator.md", "`reason`")) - ALL_IS_WELL - set(ADVICE) == set()


def test_the_troubleshooting_page_gives_the_same_advice():
    table = rows("troubleshooting.md", "Reason")
    assert {reason: advice for names, advice in table for reason in re.findall(r"`(\w+)`", names)} == ADVICE
