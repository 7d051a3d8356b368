"""Everything that a checkpoint holds and a joiner receives."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from steadystep.contract.goodput.noise import NoiseScale
from steadystep.training.base import torch_private
from steadystep.training.base.errors import Refusal
from steadystep.training.optim.gradient_norms import is_adam_like
from steadystep.training.state.snapshot import plain
from steadystep.training.state.step_timer import StepTimer

Snapshot = dict[str, Any]

_RECENT_LINES = 512


class TrainingState:
    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, parts: Mapping[str, Any], extras: Mapping[str, Any]
    ) -> None:
        for name, extra in extras.items():
            if not (isinstance(name, str) and hasattr(extra, "state_dict") and hasattr(extra, "load_state_dict")):
                raise Refusal(f"state[{name!r}] needs a string for a name, and state_dict and load_state_dict methods.")
        # Saved without torch.compile's wrapper, so that the weights load into the plain model.
        self.model = torch_private.uncompiled(model)
        self._optimizer = optimizer
        self._parts = {"model": self.model, **parts, **{f"state[{name!r}]": extra for name, extra in extras.items()}}
        self._model_parameters = list(self.model.parameters())
        known = set(map(id, self._model_parameters))
        self._other_parameters = [p for group in optimizer.param_groups for p in group["params"] if id(p) not in known]
        self.parameters: list[nn.Parameter] = self._model_parameters + self._other_parameters
        self.step = 0
        self.spare: list[torch.Tensor] = []
        self.noise, self.step_timer = NoiseScale(), StepTimer()
        self.is_current = False  # whether this is the job's state, not just what the script built
        self.concluding = False  # training is over, and only the final save is left
        # The log's newest lines, by step: whoever becomes the main worker may have to write them.
        self.recent_lines: deque[tuple[int, str]] = deque(maxlen=_RECENT_LINES)
        self.snapshot(copy_tensors=False)  # refuses unsafe state now, not at the first checkpoint

    def set_memory_aside(self) -> None:
        """For the moments that a peer will send: a transfer into untouched memory takes three times as long."""
        moments = 2 if is_adam_like(self._optimizer) else bool(self._optimizer.defaults.get("momentum"))
        if not self._optimizer.state:
            self.spare = [torch.zeros_like(p) for p in self.parameters * moments if p.requires_grad and p.is_cpu]

    def snapshot(self, *, copy_tensors: bool) -> Snapshot:
        others = [parameter.data for parameter in self._other_parameters]
        return {
            "step": self.step,
            "noise": self.noise.state_dict(),
            "stopwatch": self.step_timer.state_dict(),
            "trainable": [parameter.requires_grad for parameter in self.parameters],
            "other_parameters": plain(others, "parameters", copy_tensors=copy_tensors),
            "parts": {name: plain(p.state_dict(), name, copy_tensors=copy_tensors) for name, p in self._parts.items()},
        }

    def weights(self) -> Mapping[str, Any]:
        weights: Mapping[str, Any] = plain(self.model.state_dict(), "model", copy_tensors=True)
        return weights

    def load(self, snapshot: Snapshot) -> None:
        stored = snapshot["parts"]
        if stored.keys() != self._parts.keys():
            raise Refusal(f"The run's state has {', '.join(stored)}; but this script has {', '.join(self._parts)}.")
        for name, part in self._parts.items():
            try:
                part.load_state_dict(stored[name])
            except (RuntimeError, ValueError, KeyError) as error:
                raise Refusal(f"The run's {name} does not fit this script's: {error}") from None
        for parameter, value in zip(self._other_parameters, snapshot["other_parameters"], strict=True):
            parameter.data.copy_(value)
        for parameter, trainable in zip(self.parameters, snapshot["trainable"], strict=True):
            parameter.requires_grad_(trainable)
        self.noise.load_state_dict(snapshot["noise"])
        self.step_timer.load_state_dict(snapshot["stopwatch"])
        self.step = snapshot["step"]

    @property
    def group_sizes(self) -> list[int]:
        return [len(group["params"]) for group in self._optimizer.param_groups]

    def layout(self) -> list[str]:
        """What must be equal on all workers, in words that an error can show."""
        tensors = {name: value for name, value in self.model.state_dict().items() if isinstance(value, torch.Tensor)}
        return [
            *(f"{name} of shape {tuple(tensor.shape)}, {tensor.dtype}" for name, tensor in tensors.items()),
            f"{type(self._optimizer).__name__} with groups of {self.group_sizes} parameters",
            f"state of {', '.join(self._parts)}",
        ]
