"""Under `Optimizer`: the parameters whose optimizer state this worker holds, and the moves that change that."""

import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from steadystep.contract.memory import HOLDERS
from steadystep.training.comm.group import Group
from steadystep.training.comm.point_to_point import exchange, in_batches
from steadystep.training.sharding import fitting
from steadystep.training.sharding.placement import Holders, Host, Placement
from steadystep.training.state.parameter_state import StateLayout, put_state, take_apart
from steadystep.training.state.training_state import TrainingState

_STEPS_TO_EVEN_OUT = 8


class Holdings:
    """A parameter is known by its place among the sorted names."""

    def __init__(self, state: TrainingState, device: torch.device) -> None:
        self.state, self._device = state, device
        self.names = sorted(state.named_parameters)
        self.parameters = [state.named_parameters[name] for name in self.names]
        self.own: set[int] = set()
        self.holders: list[Holders] = []  # in the present group
        self._hosts: Mapping[int, Host] = {}
        self._even_for: list[int] | None = None  # the sizes at which nothing more was worth moving
        self._moments: float = fitting.moments_of(state.optimizer)

    @property
    def has_all(self) -> bool:
        return len(self.own) == len(self.names)

    def keep(self, indexes: Collection[int]) -> None:
        """And no others."""
        self.own = set(indexes)
        for index, parameter in enumerate(self.parameters):
            if index not in self.own:
                put_state(self.state.optimizer, parameter, {})

    def meet(self, held_by_rank: Sequence[Collection[int]], hosts: Sequence[Host]) -> bool:
        """In a new group. False if some parameter has no holder in it."""
        holders: list[list[int]] = [[] for _ in self.names]
        for rank, held in enumerate(held_by_rank):
            for index in held:
                holders[index].append(rank)
        self.holders, self._hosts, self._even_for = list(map(tuple, holders)), dict(enumerate(hosts)), None
        return all(holders)

    def begin_with(self, rank: int, holder: int) -> None:
        """With the state as the script has built it on one worker."""
        self.holders = [(holder,)] * len(self.names)
        self.keep(range(len(self.names)) if rank == holder else ())

    def by_id(self) -> dict[int, Holders]:
        return dict(zip(map(id, self.parameters), self.holders, strict=True))

    def first_held_by(self, group: Group) -> list[int]:
        """Those that this worker speaks for."""
        return [index for index in sorted(self.own) if group.size == 1 or self.holders[index][0] == group.rank]

    def shortage(self, group: Group, leaving: Collection[int] = (), source: int = 0) -> str | None:
        """Collective. What the others would lack in memory, by the `source`: a joiner may train other layers as yet."""
        with_state = [one for one in self.parameters if self.state.optimizer.state.get(one)]
        held = sum(take_apart(self.state.optimizer.state[one], "")[0].size for one in with_state)
        own = [fitting.memory_of_worker(self._device), held, sum(one.nbytes for one in with_state)]
        memory, held_bytes, their_weights = group.gather(torch.tensor(own)).T.tolist()
        self._moments = sum(held_bytes) / sum(their_weights) if sum(their_weights) else self._moments
        size, loads = fitting.size_of(self.parameters, self._moments), self._from_scratch(leaving).loads
        needs = {rank: size.weights + size.gradients + self._moments * load for rank, load in loads.items()}
        tightest = max(needs, key=lambda rank: needs[rank] - memory[rank])
        problem = fitting.shortage(len(loads), needs[tightest], memory[tightest]) or ""
        return group.gather_bytes(problem.encode())[source].decode() or None

    def share_out(self, group: Group) -> None:
        """Collective. Of a state that one worker has just taken up."""
        self._move(group, self._from_scratch().holders)

    def read(self, rank: int, state_of: Callable[[str], dict[object, object]]) -> None:
        """This worker's part of a checkpoint."""
        self.keep(())
        self.holders = self._from_scratch().holders
        own = [index for index, holders in enumerate(self.holders) if rank in holders]
        for index in own:
            put_state(self.state.optimizer, self.parameters[index], state_of(self.names[index]))
        self.own = set(own)

    def make_second_copies(self, group: Group, leaving: Collection[int] = ()) -> None:
        """Collective. All at once, so that no step is made with one holder alone."""
        self._move(group, Placement(self._sizes, self.holders, self._hosts_without(leaving)).holders, leaving)

    def even_out(self, group: Group) -> None:
        """Collective, between two steps. A little at a time."""
        if self._even_for != (sizes := self._sizes):
            placement = Placement(sizes, self.holders, self._hosts)
            if placement.even_out(HOLDERS * sum(sizes) / _STEPS_TO_EVEN_OUT):
                self._move(group, placement.holders)
            else:
                self._even_for = sizes

    @property
    def _sizes(self) -> list[int]:
        return [one.nbytes * one.requires_grad for one in self.parameters]

    def _hosts_without(self, ranks: Collection[int]) -> dict[int, Host]:
        return {rank: host for rank, host in self._hosts.items() if rank not in ranks}

    def _from_scratch(self, leaving: Collection[int] = ()) -> Placement:
        placement = Placement(self._sizes, [()] * len(self.names), self._hosts_without(leaving))
        while placement.even_out(math.inf):
            pass
        return placement

    def _move(self, group: Group, wanted: list[Holders], leaving: Collection[int] = ()) -> None:
        # A copy comes from the holder that it replaces. The two that remain can then still be compared.
        moves = [
            (index, next((rank for rank in old if rank not in new), old[0]), taker)
            for index, (old, new) in enumerate(zip(self.holders, wanted, strict=True))
            for taker in new
            if taker not in old
        ]
        if moves:
            self._carry(group, moves)
        self.holders = wanted
        if group.rank not in leaving:  # it may yet be needed, if those that stay are lost
            self.keep([index for index, holders in enumerate(wanted) if group.rank in holders])

    def _carry(self, group: Group, moves: Sequence[tuple[int, int, int]]) -> None:
        optimizer = self.state.optimizer
        given = {
            index: take_apart(optimizer.state.get(self.parameters[index], {}), self.names[index])
            for index, giver, _ in moves
            if giver == group.rank
        }
        texts = group.gather_bytes(json.dumps([(index, layout) for index, (layout, _) in given.items()]).encode())
        layouts = {index: StateLayout.from_json(layout) for text in texts for index, layout in json.loads(text)}
        for batch in in_batches((move, layouts[move[0]].size) for move in moves):
            taken = {
                index: [one.new(self.parameters[index]) for one in layouts[index].tensors]
                for index, _, taker in batch
                if taker == group.rank
            }
            own = {index: tensors for index, (_, tensors) in given.items()} | taken
            exchange(group, [(giver, taker, own.get(index, ())) for index, giver, taker in batch])
            for index, tensors in taken.items():
                put_state(optimizer, self.parameters[index], layouts[index].filled(tensors))
                self.own.add(index)
        group.gather(torch.tensor([True]))  # nobody drops a copy before all have arrived
