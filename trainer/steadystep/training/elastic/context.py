"""The parts of a run that the script provides, checked and put together."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from steadystep.contract.timeline import Timeline
from steadystep.training.base.device import ComputeDevice
from steadystep.training.base.options import RunOptions
from steadystep.training.data.fetching import Fetcher
from steadystep.training.data.loading import LoaderOptions
from steadystep.training.data.streams.timeline import StreamTimeline
from steadystep.training.optim.adaptive_batch import BatchSizeTuner
from steadystep.training.optim.plateau import PlateauGuard
from steadystep.training.optim.update import Updater
from steadystep.training.sharding.holdings import Holdings
from steadystep.training.state.training_state import TrainingState


@dataclass(frozen=True)
class RunContext:
    """What is trained, whoever runs the loop."""

    options: RunOptions
    timeline: Timeline
    dataset: Any
    state: TrainingState
    device: torch.device
    holdings: Holdings | None  # under Optimizer

    @property
    def streams(self) -> StreamTimeline | None:
        return self.timeline if isinstance(self.timeline, StreamTimeline) else None


@dataclass(frozen=True)
class LoopContext(RunContext):
    """With what the library's own loop needs."""

    model: nn.Module
    fetcher: Fetcher
    compute: ComputeDevice
    updater: Updater
    loader: LoaderOptions
    tuner: BatchSizeTuner | None
    plateau: PlateauGuard
