"""The loss scale of fp16 training."""

from typing import Any

import torch


class LossScale:
    """torch's GradScaler, with its scale kept on the host: each reading from a GPU would wait for it."""

    def __init__(self, device: torch.device) -> None:
        self._scaler = torch.amp.GradScaler(device.type)
        self._scaler.scale(torch.zeros((), device=device))  # it sets itself up on first use
        self.value = self._scaler.get_scale()

    def unscale(self, optimizer: torch.optim.Optimizer) -> None:
        self._scaler.unscale_(optimizer)

    def step(self, optimizer: torch.optim.Optimizer) -> bool:
        """Steps the optimizer, unless a gradient has overflowed. Returns whether it did."""
        self._scaler.step(optimizer)
        self._scaler.update()
        before, self.value = self.value, self._scaler.get_scale()
        return self.value >= before

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scaler.load_state_dict(state)
        self.value = self._scaler.get_scale()
