"""Notices a change to what the state consists of, which no joiner or resume could follow."""

from torch import nn
from torch.optim import Optimizer

from steadystep.training.base import torch_private
from steadystep.training.base.errors import Refusal

_WHY = "so it would not fit a worker that joins or resumes"


class Structure:
    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._model, self._optimizer = model, optimizer
        self._members = [members for module in model.modules() for members in torch_private.own_members(module)]
        self._outline, self._parts, self._sizes = self._quick_outline(), self._state_parts(), self._group_sizes()

    def check(self) -> None:
        if (sizes := self._group_sizes()) != self._sizes:
            raise Refusal(
                f"The optimizer went from groups of {self._sizes} parameters to {sizes}, {_WHY}. "
                "Give it all of them at the start, and unfreeze with requires_grad_."
            )
        if (outline := self._quick_outline()) == self._outline:
            return
        parts = self._state_parts()
        if changed := sorted({name for name, _ in parts ^ self._parts}):
            raise Refusal(
                f"The model's {', '.join(changed[:5])} came, went or was replaced during training, {_WHY}. "
                "Change its structure before making the Run, and only its values after that. "
                "To prune later, call torch.nn.utils.prune.identity first, and then write into the mask."
            )
        self._outline = outline

    def _quick_outline(self) -> list[object]:
        """Changes whenever the structure does, and takes microseconds."""
        parameters, buffers, children = (self._members[start::3] for start in range(3))
        objects = [id(one) for members in (*parameters, *children) for one in members.values()]
        return [
            objects,
            [name for members in (*parameters, *buffers) for name, one in members.items() if one is not None],
        ]

    def _state_parts(self) -> set[tuple[str, int]]:
        state = self._model.state_dict(keep_vars=True)
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        return {(name, id(parameters[name]) if name in parameters else 0) for name in state}

    def _group_sizes(self) -> list[int]:
        return [len(group["params"]) for group in self._optimizer.param_groups]
