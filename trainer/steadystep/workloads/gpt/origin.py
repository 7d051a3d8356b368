"""The flags and the text that a run began with."""

import hashlib
from pathlib import PurePath
from typing import Any

from torch import nn

from steadystep.workloads.gpt.options import Options


class Origin:
    """As a part of the run's state it reaches every joiner and every resume, and refuses one that differs."""

    def __init__(self, options: Options, text_digest: str, model: nn.Module) -> None:
        self._facts = {
            # By its last name, so that a local copy can stand in for a download.
            "--model": PurePath(options.model).name if options.model else None,
            "--lora": options.lora,
            # An adapter names its base, so that must be the one that it was trained on.
            "frozen weights of SHA-256": _frozen_digest(model),
            "--heads": options.heads,
            "--context": options.context,
            "--dropout": options.dropout,
            "--learning-rate": options.learning_rate,
            "text of SHA-256": text_digest[:12],
        }

    def state_dict(self) -> dict[str, Any]:
        return dict(self._facts)

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        for name, before in stored.items():
            if (now := self._facts[name]) != before:
                raise ValueError(
                    f"the run began with {name} {before}, but this one has {now}. Use the same, or another folder."
                )


def _frozen_digest(model: nn.Module) -> str:
    """Of the beginning of each tensor, in which any two trainings differ."""
    starts = (one.flatten()[:256].cpu().numpy().tobytes() for one in model.parameters() if not one.requires_grad)
    return hashlib.sha256(b"".join(starts)).hexdigest()[:12]
