"""The link of a process that was launched for one generation. Its agent is the replica's standby."""

import os
import sys
from typing import NoReturn

from steadystep.contract import env
from steadystep.contract.messages import Generation, Handover, Report
from steadystep.training.link.elastic import ElasticLink

_TRY_AGAIN = 75  # not 0, or a shell would go on to the commands that follow training


class RelaunchLink(ElasticLink):
    relaunches = True

    def __init__(self) -> None:
        report = Report.model_validate_json(os.environ[env.LAUNCH])
        self.last_step = report.handover.last_step if report.handover else None
        super().__init__(report.updated(Report(handover=None)))

    def wait_for_generation(self, after: int, seconds: float) -> Generation | None:
        """The first is the one that this process's env was made for, even if it has been replaced since."""
        newest = super().wait_for_generation(after, seconds)
        return newest if after else self.first_generation

    def leave(self) -> NoReturn:
        """Whether the replica leaves too is for the standby to say."""
        self.update(Report(handover=Handover(last_step=self.last_step)))
        sys.exit(_TRY_AGAIN)
