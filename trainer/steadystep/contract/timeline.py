"""How steps divide the epochs of a dataset."""

from dataclasses import dataclass

from steadystep.contract.settings import Experiment, SettingError


@dataclass(frozen=True)
class StepSpan:
    """The positions that a step takes from its epoch's order."""

    epoch: int
    start: int
    size: int


class Timeline:
    """Steps and epochs count from 1."""

    is_open_ended = False  # then the number of its steps is only an upper bound

    def __init__(self, experiment: Experiment, samples: int) -> None:
        self.samples = samples
        self._batch = experiment.global_batch_size
        self.steps_per_epoch = steps_in_epoch(samples, self._batch, drop_last=experiment.drop_last)
        if experiment.drop_last and not self.steps_per_epoch:
            raise SettingError(
                "spec.batch.dropLast",
                f"it would drop all {samples} samples, as they do not fill one global batch of {self._batch}",
            )
        self._epoch_samples = min(samples, self.steps_per_epoch * self._batch)
        self.base_steps = experiment.steps or (experiment.epochs or 0) * self.steps_per_epoch
        self.batch = min(self._batch, samples)  # of a full step

    @property
    def total_steps(self) -> int:
        return self.base_steps

    def progress_after(self, steps: int) -> float:
        """Where the schedule stands."""
        return steps

    def weight_of(self, step: int) -> float:
        """What the step's mean gradient is multiplied by."""
        return 1

    def span(self, step: int) -> StepSpan:
        epochs_done, index = divmod(step - 1, self.steps_per_epoch)
        start = index * self._batch
        return StepSpan(epochs_done + 1, start, min(self._batch, self._epoch_samples - start))

    def pass_of(self, step: int) -> int:
        """What a framework takes for the step's epoch."""
        return (step - 1) // self.steps_per_epoch + 1

    def samples_after(self, steps: int) -> int:
        epochs_done, index = divmod(steps, self.steps_per_epoch)
        return epochs_done * self._epoch_samples + index * self._batch


def steps_in_epoch(samples: int, batch: int, *, drop_last: bool) -> int:
    return samples // batch if drop_last else -(-samples // batch)


def known_total_steps(experiment: Experiment) -> int | None:
    """The run's length, if it can be told without the dataset."""
    if experiment.samples is None:
        return experiment.steps
    return Timeline(experiment, experiment.samples).total_steps
