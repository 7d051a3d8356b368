"""A model's buffers across one step: they must survive a redo, and end up equal on every worker."""

from collections.abc import Sequence

import torch
from torch import nn

from steadystep.training.base import torch_private
from steadystep.training.base.errors import Refusal
from steadystep.training.comm.group import Group

_ADVICE = "Register a constant or a cache with persistent=False, and pass anything else in `state`."


class Buffers:
    """The model's persistent buffers, and a copy of them from before the step."""

    def __init__(self, model: nn.Module) -> None:
        # Looked up by name each time, since a layer may assign a new tensor instead of changing the old.
        self.slots = [
            (module, name)
            for _, module in sorted(model.named_modules(), key=lambda pair: pair[0])  # alike on every worker
            for name, _ in module.named_buffers(recurse=False)
            if torch_private.is_persistent(module, name)
        ]
        for module, name in self.slots:
            if not _is_writable(getattr(module, name)):
                raise Refusal(f"{_title(module, name)} is sparse or expanded, so it cannot be restored. {_ADVICE}")
        self._shapes = [getattr(module, name).shape for module, name in self.slots]
        self.before: list[torch.Tensor] = []
        self._shared: torch.Tensor | None = None
        self._changes: list[tuple[torch.Tensor, torch.Tensor]] = []  # for each: where, and to what

    @property
    def now(self) -> list[torch.Tensor]:
        buffers = [getattr(module, name) for module, name in self.slots]
        for slot, buffer, shape in zip(self.slots, buffers, self._shapes, strict=True):
            if buffer.shape != shape:
                raise Refusal(
                    f"{_title(*slot)} went from shape {tuple(shape)} to {tuple(buffer.shape)}, "
                    f"so it would not fit a worker that joins or resumes. {_ADVICE}"
                )
        return buffers

    def remember(self) -> None:
        self.before = [buffer.detach().clone() for buffer in self.now]
        self._shared, self._changes = None, []

    def restore(self) -> None:
        if self.before:
            _copy(self.now, self.before)

    def set_changes_aside(self) -> None:
        """Restores them. What had changed comes back in `take_changes`, over whatever the step makes of it."""
        pairs = zip(self.now, self.before, strict=True)
        self._changes = [(now != before, now.detach().clone()) for now, before in pairs]
        self.restore()

    def take_changes(self) -> None:
        if self._changes:
            pairs = zip(self._changes, self.now, strict=True)
            _copy(self.now, [value.where(has_changed, now) for (has_changed, value), now in pairs])

    def start_sharing(self, group: Group, source: int) -> None:
        if self.slots:
            self._shared = torch.cat([buffer.detach().reshape(-1).view(torch.uint8) for buffer in self.now])
            group.start_broadcast(self._shared, source)

    def take_shared(self) -> None:
        if self._shared is not None:
            buffers = self.now
            parts = self._shared.split([buffer.nbytes for buffer in buffers])
            _copy(buffers, [part.clone().view(b.dtype).view(b.shape) for part, b in zip(parts, buffers, strict=True)])


def _is_writable(buffer: torch.Tensor) -> bool:
    return buffer.layout == torch.strided and all(
        stride or size < 2 for size, stride in zip(buffer.shape, buffer.stride(), strict=True)
    )


def _title(module: nn.Module, name: str) -> str:
    return f"The buffer {name!r} of {type(module).__name__}"


def _copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    with torch.no_grad():
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
