"""How samples become a batch, and a batch a loss."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

Logits = Callable[[Any, Tensor], Tensor]

_NO_TARGET = -100


class NextUnit:
    """For windows of one length, in which every byte or token after the first is a target."""

    def __init__(self, logits: Logits, typecode: str) -> None:
        self._logits, self._typecode = logits, typecode

    def collate(self, windows: list[bytes]) -> Tensor:
        units = np.frombuffer(b"".join(windows), self._typecode)
        return torch.from_numpy(units.astype(np.int64).reshape(len(windows), -1))

    def loss(self, model: nn.Module, windows: Tensor) -> Tensor:
        return functional.cross_entropy(self._logits(model, windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


class AnswersOnly:
    """For chats. They are padded on the right, which a causal model needs no mask for."""

    def __init__(self, logits: Logits, typecode: str) -> None:
        self._logits, self._typecode = logits, typecode

    def collate(self, chats: list[bytes]) -> tuple[Tensor, Tensor, int]:
        rows = [torch.from_numpy(np.frombuffer(chat, self._typecode).astype(np.int64)) for chat in chats]
        marked = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=~0)
        tokens, targets = marked.where(marked >= 0, ~marked), marked.where(marked >= 0, _NO_TARGET)[:, 1:]
        return tokens[:, :-1], targets, int((targets >= 0).sum())

    def loss(self, model: nn.Module, batch: tuple[Tensor, Tensor, int]) -> tuple[Tensor, int]:
        tokens, targets, count = batch
        logits = self._logits(model, tokens).flatten(0, 1)
        return functional.cross_entropy(logits, targets.flatten(), ignore_index=_NO_TARGET, reduction="sum"), count
