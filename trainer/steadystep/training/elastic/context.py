"""The parts of a run that the script provides, checked and put together."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from steadystep.contract.timeline import Timeline
from steadystep.training.base.device import Placer
from steadystep.training.base.options import Options
from steadystep.training.data.loading import Fetcher
from steadystep.training.optim.adaptive_batch import Adapter
from steadystep.training.optim.update import Updater
from steadystep.training.state.training_state import TrainingState


@dataclass(frozen=True)
class Subject:
    """What is trained, whoever runs the loop."""

    options: Options
    timeline: Timeline
    dataset: Any
    state: TrainingState
    device: torch.device


@dataclass(frozen=True)
class Recipe(Subject):
    """With what the library's own loop needs."""

    model: nn.Module
    fetcher: Fetcher
    placer: Placer
    updater: Updater
    loader_workers: int
    adapter: Adapter | None
