"""Sums up the reports of a replica's workers as one."""

from collections.abc import Sequence

from steadystep.contract.messages import Exit, Phase, Progress, Report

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
_TERMINATION_MESSAGE_BYTES, _PROGRESS_BYTES = 4000, 1500


def summarize(reports: Sequence[Report]) -> Report:
    """A replica is as far as its slowest worker. The first worker speaks for it in all else."""
    slowest = min(reports, key=lambda report: (report.generation, _LEAST_ADVANCED_FIRST.index(report.phase)))
    of_all = Report(
        phase=slowest.phase,
        generation=slowest.generation,
        holds_state=any(one.holds_state for one in reports),
        stopping=any(one.stopping for one in reports),
        preloading=any(one.preloading for one in reports),
        overdue=next((one.overdue for one in reports if one.overdue), None),
        cannot_connect=max((one.cannot_connect for one in reports if one.cannot_connect), key=len, default=None),
        outvoted=sum(one.outvoted for one in reports),
        renames_on_success=(),
    )
    return reports[0].updated(of_all)


def as_termination_message(report: Report) -> bytes:
    """The report as JSON, cut down until the kubelet will keep it whole."""
    texts = ("storage_problem", "drift", "resume_differs", "overdue", "cannot_connect", "does_not_fit", "divergence")
    report = report.updated(Report.model_validate({"notices": (), **dict.fromkeys(texts)}))
    if report.progress and len(report.progress.model_dump_json().encode()) > _PROGRESS_BYTES:
        progress = Progress.model_validate(dict(report.progress) | {"metrics": None, "evaluation": None})
        report = report.updated(Report(progress=progress))
    while len(text := report.model_dump_json().encode()) > _TERMINATION_MESSAGE_BYTES and report.exit:
        output, message = report.exit.output or "", report.exit.message
        fewer_lines = output[100:].partition("\n")[2] or output[100:]
        cut = {"output": fewer_lines} if 2 * len(output) > len(message) else {"message": message[100:]}
        shorter = Exit.model_validate(dict(report.exit) | cut)
        report = report.updated(Report(exit=shorter))
    return text
