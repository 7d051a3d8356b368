"""Learning rates that the loop's body sets, as a plateau scheduler does. The job's own schedule would undo them."""

import gc
from collections.abc import Callable, Collection

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from steadystep.training.base.errors import Refusal
from steadystep.training.optim.several import members_of

_CONFLICT = (
    "The job sets spec.learningRate, which would undo at the next step whatever the script's ReduceLROnPlateau does. "
    "Remove one of them."
)


class PlateauGuard:
    def __init__(self, optimizer: Optimizer, extras: Collection[object], *, job_sets_rate: bool) -> None:
        if job_sets_rate and any(isinstance(one, ReduceLROnPlateau) for one in extras):
            raise Refusal(_CONFLICT)
        self._optimizer, self._extras, self._job_sets_rate = optimizer, extras, job_sets_rate
        self._unsaved: list[ReduceLROnPlateau] = []
        self._rates: list[float] = []

    def before_training(self) -> None:
        """An optimizer does not know its schedulers, so only a search finds one that is not in `state`."""
        found = [one for one in gc.get_objects() if issubclass(type(one), ReduceLROnPlateau)]
        self._unsaved = [
            one
            for one in found
            if getattr(one, "optimizer", None) in members_of(self._optimizer) and one not in self._extras
        ]

    def before_body(self) -> None:
        self._rates = self._present_rates() if self._job_sets_rate else []

    def after_body(self, warn_once: Callable[[str, str], None]) -> None:
        if any(one.last_epoch > 0 for one in self._unsaved):
            if self._job_sets_rate:
                raise Refusal(_CONFLICT)
            warn_once(
                "SchedulerNotSaved",
                "The script's ReduceLROnPlateau is not in `state`, so a joiner or a resume would not know how "
                "long the plateau has lasted. Put it there.",
            )
        if self._job_sets_rate and self._rates != self._present_rates():
            warn_once(
                "RateOverridden",
                "The loop's body has changed a learning rate. That holds for one step, and then spec.learningRate "
                "sets it again. Remove that field to let the script set the rate.",
            )

    def _present_rates(self) -> list[float]:
        """Reading one that is a tensor might wait for the device."""
        return [group["lr"] for group in self._optimizer.param_groups if isinstance(group.get("lr"), int | float)]
