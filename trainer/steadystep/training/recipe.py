"""The parts of a run that the script provides, checked and put together."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from steadystep.contract.timeline import Timeline
from steadystep.training.device import Placement
from steadystep.training.loading import Fetcher
from steadystep.training.options import Options
from steadystep.training.state import TrainingState
from steadystep.training.updating import Updater


@dataclass(frozen=True)
class Recipe:
    options: Options
    timeline: Timeline
    model: nn.Module
    dataset: Any
    fetcher: Fetcher
    placement: Placement
    updater: Updater
    state: TrainingState
    loader_workers: int
