"""Sums up the reports of a replica's workers as one."""

from collections.abc import Sequence

from steadystep.contract.messages import Phase, Report

_LEAST_ADVANCED_FIRST: tuple[Phase, ...] = (
    "starting",
    "ready",
    "broken",
    "forming",
    "training",
    "holding",
    "left",
    "finished",
)
_TERMINATION_MESSAGE_BYTES = 4000


def summarize(reports: Sequence[Report]) -> Report:
    """A replica is as far as its slowest worker. The first worker speaks for it in all else."""
    slowest = min(reports, key=lambda report: (report.generation, _LEAST_ADVANCED_FIRST.index(report.phase)))
    return reports[0].model_copy(
        update={
            "phase": slowest.phase,
            "generation": slowest.generation,
            "holds_state": any(report.holds_state for report in reports),
            "stopping": any(report.stopping for report in reports),
        }
    )


def as_termination_message(report: Report) -> bytes:
    """The report as JSON, cut down until the kubelet will keep it whole."""
    report = report.model_copy(update={"notices": (), "storage_problem": None, "drift": None})
    while len(text := report.model_dump_json().encode()) > _TERMINATION_MESSAGE_BYTES and report.exit:
        shorter = report.exit.model_copy(update={"message": report.exit.message[100:]})
        report = report.model_copy(update={"exit": shorter})
    return text
