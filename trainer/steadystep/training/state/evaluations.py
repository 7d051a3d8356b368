"""What `evaluate` has returned, and the step at which it was best."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

from steadystep.contract.messages import MAX_METRICS
from steadystep.contract.output import Best
from steadystep.contract.steplog import EvaluationRecord, finite_or_none
from steadystep.training.base.errors import Refusal
from steadystep.training.optim.losses import is_metric_name

MOST_STEPS = 20_000


class Evaluations:
    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=MOST_STEPS)
        self.rule: tuple[str, str] | None = None
        self.best: Best | None = None
        self.newest: dict[str, float] = {}  # of each of the first few names

    def keep_best(self, rule: Any) -> None:
        match rule:
            case None | (str(), "min" | "max"):
                self.rule = rule and tuple(rule)
            case _:
                raise Refusal(
                    f'keep_best must be a metric\'s name and "min" or "max", as ("loss", "min"), not {rule!r}.'
                )

    @property
    def text(self) -> str:
        return "".join(self._lines)

    def add(self, step: int, results: Mapping[str, float], *, may_be_best: bool) -> None:
        """A name that the step has had already gets a number."""
        metrics: dict[str, float | None] = {}
        if self._lines and (last := EvaluationRecord.model_validate_json(self._lines[-1])).step == step:
            metrics = dict(last.metrics)
            self._lines.pop()
        for name, value in results.items():
            name = name.encode(errors="replace").decode()
            names = (name if count == 1 else f"{name} ({count})" for count in range(1, len(metrics) + 2))
            metrics[free := next(one for one in names if one not in metrics)] = finite_or_none(value)
            if may_be_best and self.rule and free == self.rule[0] and self._is_better(value):
                self.best = Best(metric=free, mode=self.rule[1], step=step, value=value)
        self._lines.append(EvaluationRecord(step=step, metrics=metrics).model_dump_json() + "\n")
        newest = [(name, value) for name, value in (self.newest | metrics).items() if is_metric_name(name)]
        self.newest = {name: value for name, value in newest[:MAX_METRICS] if value is not None}

    def state_dict(self) -> dict[str, Any]:
        return {"lines": self.text, "newest": dict(self.newest), "best": self.best and self.best.model_dump_json()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._lines = deque((f"{line}\n" for line in state.get("lines", "").split("\n")[:-1]), maxlen=MOST_STEPS)
        self.newest = dict(state.get("newest", {}))
        best = Best.model_validate_json(state["best"]) if state.get("best") else None
        self.best = best if best and self.rule in (None, (best.metric, best.mode)) else None

    def _is_better(self, value: float) -> bool:
        best = self.best
        return math.isfinite(value) and (not best or (value < best.value if best.mode == "min" else value > best.value))
