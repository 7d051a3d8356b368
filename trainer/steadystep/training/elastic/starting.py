"""Where the state comes from when no worker has it: a checkpoint, or the script as it began."""

import copy

from steadystep.training.elastic.context import RunContext
from steadystep.training.elastic.verifier import Verifier
from steadystep.training.link.reporter import log
from steadystep.training.state.training_state import Snapshot
from steadystep.training.storage.output import OutputFolder


class StartingPoint:
    def __init__(self, context: RunContext, output: OutputFolder | None, verifier: Verifier) -> None:
        self._state, self._output, self._verifier = context.state, output, verifier
        self._holdings = context.holdings
        self._first: Snapshot | None = None
        self.is_used = False

    def load(self, verified_step: int | None) -> None:
        """With a `verified_step`, the workers' states have differed since, and this worker's own is of no use."""
        state, output = self._state, self._output
        self.is_used, state.concluding, state.left_loop = True, False, False
        if self._holdings:
            self._holdings.own.clear()  # whatever comes of this, it is no part of the state that its peers had
        if output and verified_step is not None:
            output.distrust_after(verified_step)
        if not (output and output.resume(goes_back=verified_step is not None)) and not state.is_as_built:
            if self._first is None:
                raise RuntimeError("No worker holds a sound state and there is no checkpoint, so the job starts over.")
            state.load(copy.deepcopy(self._first))
        while state.recent_lines and state.recent_lines[-1][0] > state.step:
            state.recent_lines.pop()
        self._verifier.begin_run()
        if self._holdings and not state.step:
            self.keep_first_state()  # before its parts are dealt out
        state.concluding, state.is_current = bool(output and output.is_complete()), True
        state.is_as_built = False
        if state.concluding:
            log.warning("steadystep: this run was completed at step %d, so there is nothing to train.", state.step)
        elif state.step:
            log.warning("steadystep: resuming after step %d.", state.step)

    def keep_first_state(self) -> None:
        """On the host, as what to go back to until there is a checkpoint."""
        if self._first is None and not self._state.step:
            self._first = self._state.snapshot(copy_tensors=True)

    def forget_first_state(self) -> None:
        self._first = None
