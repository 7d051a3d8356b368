"""Several optimizers as one, so that the rest of the library knows only one."""

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from steadystep.training.base.errors import Refusal
from steadystep.training.base.validation import check_optimizer


def as_one(optimizers: Optimizer | Sequence[Optimizer]) -> Optimizer:
    members: list[Any] = list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
    if not members:
        raise Refusal("The list of optimizers is empty.")
    for member in members:
        check_optimizer(member)
    return JointOptimizer(members) if members[1:] else members[0]


def members_of(optimizer: Optimizer) -> Sequence[Optimizer]:
    return optimizer.members if isinstance(optimizer, JointOptimizer) else [optimizer]


def is_torchs_own(optimizer: Optimizer) -> bool:
    return all(type(one).__module__.startswith("torch.optim") for one in members_of(optimizer))


class JointOptimizer(Optimizer):
    """Has no state of its own. Its groups are its members', in their order."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self.members = members
        self.note_parameters()
        first, *others = (member.defaults for member in members)
        self.defaults = {key: value for key, value in first.items() if all(key in other for other in others)}

    def note_parameters(self) -> None:
        """Again if the members have been given others."""
        self.state = _JointState(self.members)  # type: ignore[assignment]

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in self.members for group in member.param_groups]

    def step(self) -> None:  # type: ignore[override]
        for member in self.members:
            member.step()

    def state_dict(self) -> dict[str, Any]:
        """In the form that one optimizer's has."""
        joint: dict[str, Any] = {"state": {}, "param_groups": [], "members": []}
        for member, first in zip(self.members, self._firsts(), strict=True):
            own = dict(member.state_dict())
            joint["state"] |= {first + index: state for index, state in own.pop("state").items()}
            joint["param_groups"] += _renumbered(own.pop("param_groups"), first)
            joint["members"].append(own)
        return joint

    def load_state_dict(self, joint: dict[str, Any]) -> None:
        if len(joint.get("members", ())) != len(self.members) or len(joint["param_groups"]) != len(self.param_groups):
            raise ValueError("it has another number of optimizers or of parameter groups")
        groups = iter(joint["param_groups"])
        for member, first, rest in zip(self.members, self._firsts(), joint["members"], strict=True):
            own = [next(groups) for _ in member.param_groups]
            state = {n - first: joint["state"][n] for group in own for n in group["params"] if n in joint["state"]}
            member.load_state_dict({"state": state, "param_groups": _renumbered(own, -first), **rest})

    def _firsts(self) -> Iterator[int]:
        first = 0
        for member in self.members:
            yield first
            first += sum(len(group["params"]) for group in member.param_groups)


class _JointState(MutableMapping[torch.Tensor, Any]):
    def __init__(self, members: Sequence[Optimizer]) -> None:
        self._members, self._owners = members, dict[torch.Tensor, Optimizer]()
        for number, member in enumerate(members):
            for parameter in (parameter for group in member.param_groups for parameter in group["params"]):
                if self._owners.setdefault(parameter, member) is not member:
                    problem = f"Optimizer {number} has a parameter of shape {tuple(parameter.shape)}"
                    raise Refusal(f"{problem} that an earlier one has too. It would be updated twice in a step.")

    def __getitem__(self, parameter: torch.Tensor) -> Any:
        if parameter not in (state := self._owners[parameter].state):  # which would make an entry
            raise KeyError(parameter.shape)
        return state[parameter]

    def __setitem__(self, parameter: torch.Tensor, value: Any) -> None:
        self._owners[parameter].state[parameter] = value

    def __delitem__(self, parameter: torch.Tensor) -> None:
        del self._owners[parameter].state[parameter]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (parameter for member in self._members for parameter in member.state)

    def __len__(self) -> int:
        return sum(len(member.state) for member in self._members)


def _renumbered(groups: Sequence[dict[str, Any]], shift: int) -> list[dict[str, Any]]:
    return [group | {"params": [index + shift for index in group["params"]]} for group in groups]
