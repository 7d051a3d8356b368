"""The timeline of a run whose batch grows and shrinks.

Its length is fixed in progress: as many steps' worth as the run would have at its base batch. Samples are taken from
each epoch's order one after another, whatever the batch.
"""

import math

from steadystep.contract.goodput.batch_size import batch_limits, gain
from steadystep.contract.settings import Experiment
from steadystep.contract.timeline import StepSpan, Timeline


class AdaptiveTimeline(Timeline):
    """Knows the steps from its last change of batch on. Those yet to come are laid out at the present batch."""

    def __init__(self, experiment: Experiment, samples: int) -> None:
        super().__init__(experiment, samples)
        self.limits = batch_limits(experiment, samples)
        self._drop_last = experiment.drop_last
        self.progress = 0.0
        self._steps_done, self._gain = 0, 1.0
        self.changed_after = 0
        self._epoch, self._start, self._samples_before = 1, 0, 0  # where the run stood at that step

    @property
    def total_steps(self) -> int:
        """A forecast until the run ends. It is never above `base_steps`."""
        return self._steps_done + math.ceil((self.base_steps - self.progress) / self._gain)

    def progress_after(self, steps: int) -> float:
        """Known only for the last step that was made."""
        return self.progress

    def weight_of(self, step: int) -> float:
        """Below 1 for an epoch's short step, whose few samples must not get a rate that was scaled up for many."""
        return max(self.span(step).size, self.limits.base) / self.batch

    def advance(self, noise_scale: float, next_batch: int) -> None:
        """Count the next step as made."""
        self._steps_done += 1
        gained = max(1.0, self.weight_of(self._steps_done) * gain(noise_scale, self.limits.base, self.batch))
        self.progress = min(self.progress + gained, float(self.base_steps))
        if next_batch != self.batch:
            last = self.span(self._steps_done)
            self._samples_before = self.samples_after(self._steps_done)
            self._epoch, self._start = last.epoch, last.start + last.size
            self.changed_after, self.batch = self._steps_done, next_batch
        self._gain = max(1.0, gain(noise_scale, self.limits.base, self.batch))

    def span(self, step: int) -> StepSpan:
        index = step - self.changed_after - 1
        epoch, start = self._epoch, self._start + index * self.batch
        if (beyond := index - self._steps_in(self.samples - self._start)) >= 0:
            epochs_done, index = divmod(beyond, self._steps_in(self.samples))
            epoch, start = epoch + 1 + epochs_done, index * self.batch
        return StepSpan(epoch, start, min(self.batch, self.samples - start))

    def samples_after(self, steps: int) -> int:
        if steps == self.changed_after:
            return self._samples_before
        last = self.span(steps)
        if last.epoch == self._epoch:
            return self._samples_before + last.start + last.size - self._start
        whole = self._used(self.samples - self._start) + (last.epoch - self._epoch - 1) * self._used(self.samples)
        return self._samples_before + whole + last.start + last.size

    def state_dict(self) -> dict[str, float]:
        return {name: getattr(self, attribute) for name, attribute in _STORED.items()}

    def load_state_dict(self, state: dict[str, float]) -> None:
        for name, attribute in _STORED.items():
            setattr(self, attribute, state[name])

    def _steps_in(self, samples: int) -> int:
        return -(-self._used(samples) // self.batch)

    def _used(self, samples: int) -> int:
        return samples - samples % self.batch if self._drop_last else samples


_STORED = {
    "progress": "progress",
    "batch": "batch",
    "steps": "_steps_done",
    "gain": "_gain",
    "changed_after": "changed_after",
    "epoch": "_epoch",
    "start": "_start",
    "samples": "_samples_before",
}
