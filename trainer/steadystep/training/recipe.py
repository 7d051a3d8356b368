"""The parts of a run that the script provides, checked and put together."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from steadystep.contract.timeline import Timeline
from steadystep.training.adapting import Adapter
from steadystep.training.device import Placer
from steadystep.training.loading import Fetcher
from steadystep.training.options import Options
from steadystep.training.state import TrainingState
from steadystep.training.updating import Updater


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
