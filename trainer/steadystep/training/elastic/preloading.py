"""Sends joiners the state a part at a time, while the members train on in their old group.

With each step a joiner gets a few more parameters with their optimizer state, and the gradient of all that it has. It
updates them as everyone does. None of this is trusted: when it joins, whatever differs is sent again.
"""

import contextlib
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from steadystep.contract.order import update_seed
from steadystep.training.base.errors import GroupBroken
from steadystep.training.comm.group import Group
from steadystep.training.comm.point_to_point import exchange, in_batches
from steadystep.training.data.seeding import seed_generators
from steadystep.training.elastic.context import RunContext
from steadystep.training.elastic.routes import by_replica
from steadystep.training.state.parameter_state import StateLayout, TensorLayout, put_state, take_apart
from steadystep.training.state.serialization import dtype_named, flatten_state, unflatten_state
from steadystep.training.state.snapshot import plain

_STEPS = 8
WORTH_PRELOADING = 2**23  # bytes of trained weights


class Preload:
    """One worker's side of it, in the group that members and joiners will train in."""

    def __init__(self, context: RunContext, group: Group) -> None:
        self._context, self._state, self._group = context, context.state, group
        trained = [(name, one.nbytes) for name, one in self._state.named_parameters.items() if one.requires_grad]
        self._parts = list(in_batches(sorted(trained), math.ceil(sum(size for _, size in trained) / _STEPS)))
        self._sent: list[str] = []
        self._can_follow = True

    @property
    def steps_left(self) -> int:
        return len(self._parts)

    def send(self, donors: Sequence[int], joiners: Sequence[int]) -> None:
        """Collective. On a member, just before its optimizer steps."""
        state, new = self._state, self._parts.pop(0) if self._parts else []
        self._sent += new
        parameters = {name: state.named_parameters[name] for name in self._sent}
        kept = {name: take_apart(state.optimizer.state.get(parameters[name], {}), name) for name in new}
        gradients = {name: one.grad for name, one in parameters.items() if one.grad is not None}
        settings = [{key: one for key, one in own.items() if key != "params"} for own in state.optimizer.param_groups]
        outline, rates = flatten_state(plain(settings, "the optimizer's groups", copy_tensors=False))
        rates_as_numbers = {name: (one.tolist(), str(one.dtype)) for name, one in rates.items()}
        layouts = {name: layout for name, (layout, _) in kept.items()}
        header = json.dumps([state.step + 1, outline, rates_as_numbers, layouts, list(gradients)]).encode()
        self._group.broadcast_bytes(memoryview(bytearray(header)) if self._group.rank == donors[0] else None, donors[0])
        parts = [[parameters[name].data, *tensors] for name, (_, tensors) in kept.items()]
        self._carry([*parts, *([one] for one in gradients.values())], donors, joiners)

    def follow(self, donors: Sequence[int], joiners: Sequence[int]) -> None:
        """Collective. On a joiner."""
        state, parameters = self._state, self._state.named_parameters
        step, outline, rates, new, graded = json.loads(bytes(self._group.broadcast_bytes(None, donors[0])))
        layouts = {name: StateLayout.from_json(layout) for name, layout in new.items()}
        kept = {name: [self._room(one, name) for one in layout.tensors] for name, layout in layouts.items()}
        for name in parameters.keys() - set(graded):
            parameters[name].grad = None
        state.is_as_built = False
        parts = [[parameters[name].data, *tensors] for name, tensors in kept.items()]
        try:
            self._carry([*parts, *([_gradient_of(parameters[name])] for name in graded)], donors, joiners)
        except GroupBroken:
            state.move_weights()
            for parameter in parameters.values():
                parameter.grad = None
            raise
        for name, tensors in kept.items():
            put_state(state.optimizer, parameters[name], layouts[name].filled(tensors))
        if self._can_follow:
            self._can_follow = False
            with contextlib.suppress(Exception):  # an optimizer need not cope with a part of its gradient
                self._update(step, outline, rates)
                self._can_follow = True

    def _room(self, layout: TensorLayout, name: str) -> torch.Tensor:
        return self._state.spare_like(layout.new(self._state.named_parameters[name]))

    def _update(self, step: int, outline: Any, rates: Mapping[str, Any]) -> None:
        context, optimizer = self._context, self._state.optimizer
        tensors = {name: torch.tensor(value, dtype=dtype_named(dtype)) for name, (value, dtype) in rates.items()}
        for group, settings in zip(optimizer.param_groups, unflatten_state(outline, tensors), strict=True):
            for key, value in settings.items():
                own = group.get(key)
                group[key] = own.copy_(value) if isinstance(own, torch.Tensor) else value
        seed_generators(update_seed(context.options.experiment.seed, step), context.device)
        optimizer.step()

    def _carry(self, parts: Sequence[list[torch.Tensor]], donors: Sequence[int], joiners: Sequence[int]) -> None:
        """A replica gets one copy of each part, on one of its workers, which passes it to the others."""
        replicas = by_replica(joiners)
        for batch in in_batches((numbered, sum(one.nbytes for one in numbered[1])) for numbered in enumerate(parts)):
            first_hops, second_hops = [], []
            for number, tensors in batch:
                for turn, workers in enumerate(replicas):
                    entry = workers[number % len(workers)]
                    first_hops.append((donors[(number + turn) % len(donors)], entry, tensors))
                    second_hops += [(entry, other, tensors) for other in workers if other != entry]
            for hops in filter(None, (first_hops, second_hops)):
                exchange(self._group, hops)


def _gradient_of(parameter: torch.Tensor) -> torch.Tensor:
    if parameter.grad is None:
        parameter.grad = torch.empty_like(parameter)
    return parameter.grad
