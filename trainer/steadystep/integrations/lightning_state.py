"""What a Lightning run remembers beside its module, optimizer and schedulers."""

from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import EarlyStopping, WeightAveraging


def needs_validation(trainer: Any) -> bool:
    """Whether validation counts towards stopping, or swaps the module's weights for their average meanwhile."""
    return any(isinstance(one, EarlyStopping | WeightAveraging) for one in trainer.callbacks)


def kept_state(trainer: Any) -> dict[str, Any]:
    kept = {one.state_key: one for one in trainer.callbacks if _overrides(one, pl.Callback, "state_dict")}
    return kept | {f"average of {one.state_key}": one._average_model for one in _averagers(trainer)}


def lost_state(trainer: Any) -> list[str]:
    """The hooks by which Lightning would restore something, and that a resize does not call."""
    hooks = [
        (trainer.lightning_module, pl.LightningModule, "on_load_checkpoint"),
        (trainer.datamodule, pl.LightningDataModule, "load_state_dict"),
        *((one, pl.Callback, "on_load_checkpoint") for one in trainer.callbacks if one not in _averagers(trainer)),
    ]
    return [f"{type(owner).__name__}.{hook}" for owner, base, hook in hooks if _overrides(owner, base, hook)]


def _averagers(trainer: Any) -> list[WeightAveraging]:
    return [one for one in trainer.callbacks if isinstance(one, WeightAveraging)]


def _overrides(owner: object, base: type, name: str) -> bool:
    return isinstance(owner, base) and getattr(type(owner), name) is not getattr(base, name)
