"""Times a job's steps, and keeps the step-time model that is fitted to them."""

import time

from steadystep.contract.goodput.fitting import fit
from steadystep.contract.goodput.steptime import Placement, StepTimeModel, Timing, Timings
from steadystep.training.comm.vote import Tally

_UNSETTLED_STEPS = 2  # at a new size, caches are cold and kernels are still being chosen
_MOST_SECONDS = 1e6
_STEPS_A_FIT, _SECONDS_A_FIT = 8, 0.2  # both must have passed, so that fitting costs next to nothing


class StepTimer:
    """Every worker has one, since any may become the main one."""

    def __init__(self) -> None:
        self.model: StepTimeModel | None = None
        self._timings = Timings()
        self._shape: object = None
        self._last_step = 0.0
        self._restart(-_UNSETTLED_STEPS)

    def step_finished(self, tally: Tally, generation: int, placement: Placement) -> None:
        """A step's time is that from the step before, so the loop's body is in it."""
        now = time.perf_counter()
        seconds, self._last_step = now - self._last_step, now
        if (shape := (generation, placement, tally.micro_batch_size, tally.accumulation_steps)) != self._shape:
            self._note()
            self._shape, self._tally, self._placement = shape, tally, placement
            self._restart(-_UNSETTLED_STEPS)
        self._steps += 1
        if self._steps > 0:
            self._seconds += seconds
            self._compute_seconds += max(tally.seconds)
        if self._steps >= _STEPS_A_FIT and (self._seconds >= _SECONDS_A_FIT or self.model is None):
            self._note()

    def state_dict(self) -> dict[str, str]:
        return {"timings": self._timings.model_dump_json()}

    def load_state_dict(self, state: dict[str, str]) -> None:
        self._timings = Timings.model_validate_json(state["timings"])
        self.model = fit(self._timings)

    def _note(self) -> None:
        if self._steps > 0 and self._tally.micro_batch_size:
            compute = self._compute_seconds / self._steps
            timing = Timing(
                workers=self._placement.workers,
                nodes=self._placement.nodes,
                micro_batch_size=self._tally.micro_batch_size,
                pass_seconds=min(max(compute / self._tally.accumulation_steps, 1e-9), _MOST_SECONDS),
                sync_seconds=min(max(self._seconds / self._steps - compute, 0), _MOST_SECONDS),
                steps=self._steps,
            )
            self._timings = self._timings.merged([timing])
            self.model = fit(self._timings)
        self._restart(0)

    def _restart(self, steps: int) -> None:
        self._steps, self._seconds, self._compute_seconds = steps, 0.0, 0.0
