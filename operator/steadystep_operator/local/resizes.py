"""The sizes that a local run goes through."""

import re
from dataclasses import dataclass

from steadystep.contract.settings import SettingError
from steadystep.contract.timeline import known_total_steps
from steadystep_operator.api.rules import check_replicas
from steadystep_operator.api.spec import TrainingJobSpec

_FLAG = "--resize"
_ENTRY = re.compile(r"\s*([0-9]{1,15})\s*:\s*([0-9]{1,15})\s*")


@dataclass(frozen=True)
class PlannedResize:
    after_step: int
    replicas: int


def parse_resizes(text: str, spec: TrainingJobSpec) -> list[PlannedResize]:
    total, resizes = known_total_steps(spec.experiment()), list[PlannedResize]()
    for entry in filter(str.strip, text.split(",")):
        found = _ENTRY.fullmatch(entry)
        if not found:
            raise SettingError(_FLAG, f"{entry!r} should be STEP:REPLICAS, such as 100:4")
        resize = PlannedResize(int(found[1]), int(found[2]))
        if resize.after_step <= (resizes[-1].after_step if resizes else 0):
            raise SettingError(_FLAG, f"in {entry!r}: steps count from 1, and each must be later than the one before")
        if total is not None and resize.after_step > total:
            raise SettingError(_FLAG, f"in {entry!r}: the run has only {total} steps")
        if resizes and not resizes[-1].replicas:
            raise SettingError(_FLAG, f"{entry!r} follows a pause, which ends the run; run again to resume")
        try:
            check_replicas(spec, resize.replicas)
        except SettingError as refused:
            raise SettingError(_FLAG, f"in {entry!r}: {refused}") from None
        resizes.append(resize)
    return resizes
