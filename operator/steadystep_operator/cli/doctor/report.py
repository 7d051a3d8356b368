"""What an examination has found, for a terminal and for a bug report. Pure."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal, get_args

from steadystep.contract.doctor import Check, Finding
from steadystep.contract.model import JsonModel
from steadystep_operator.plurals import count

_ORDER = (*get_args(Check), "job")
_LABEL_WIDTH = 20
_TEXT_WIDTH = 100


class Report(JsonModel):
    version: Literal[1] = 1
    passed: bool
    steadystep: str
    platform: str  # of the command, which on a cluster is not that of the workers
    namespace: str | None
    seconds: float
    findings: Sequence[Finding]
    output: Sequence[str]

    def as_json(self) -> str:
        """In ASCII, so that nothing in it can act on a terminal."""
        return json.dumps(self.model_dump(exclude={"findings": {"__all__": {"kind"}}}), indent=2)


def in_order(findings: Sequence[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: _ORDER.index(finding.check))


def describe(report: Report) -> Iterator[str]:
    nodes = list(dict.fromkeys(finding.node for finding in report.findings if finding.node))
    for check, findings in groupby(report.findings, key=lambda finding: finding.check):
        # What both sides have found is said once.
        found_on: dict[tuple[str, str, str | None], dict[str | None, None]] = {}
        for one in findings:
            found_on.setdefault((one.status, one.message, one.advice), {})[one.node] = None
        for (status, message, advice), where in found_on.items():
            (node, *others) = where
            is_of_one = node and not others and (len(found_on) > 1 or status == "failed")
            yield from _field(f"{check:<11}{status}", f"on {node}: {message}" if is_of_one else message)
            if advice:
                yield from _field("", f"What to do: {advice}")
    if report.output:
        yield from ("", "The last output:", *(f"  {line}" for text in report.output for line in text.split("\n")))
    failed = list(dict.fromkeys(finding.check for finding in report.findings if finding.status == "failed"))
    warned = {finding.check for finding in report.findings if finding.status == "warning"}
    place = f" on {' and '.join(nodes)}" if nodes else ""
    yield ""
    if failed:
        yield f"Failed{place}: {', '.join(failed)}."
    else:
        yield f"Passed{place} in {report.seconds:.0f} s" + (
            f", with {count(len(warned), 'warning')}." if warned else "."
        )


def _field(label: str, text: str) -> Iterator[str]:
    """Every later line is indented, so that no message can look like a finding."""
    lines = (line for part in text.split("\n") for line in textwrap.wrap(part, _TEXT_WIDTH, break_on_hyphens=False))
    for number, line in enumerate(lines):
        yield f"{'' if number else label:<{_LABEL_WIDTH}}{line}"
