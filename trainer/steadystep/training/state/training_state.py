"""Everything that a checkpoint holds and a joiner receives."""

import copy
import uuid
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from steadystep.contract.goodput.noise import NoiseScale
from steadystep.training.base import torch_private
from steadystep.training.base.dtensors import is_dtensor, local_part
from steadystep.training.base.errors import Refusal
from steadystep.training.optim.gradient_norms import is_adam_like
from steadystep.training.optim.several import members_of
from steadystep.training.reduction.used_layers import UsedLayers
from steadystep.training.state.attributes import Attributes
from steadystep.training.state.evaluations import Evaluations
from steadystep.training.state.findings import Findings
from steadystep.training.state.frozen import FrozenParameters, Place
from steadystep.training.state.optimizer_settings import Settings, settings_of
from steadystep.training.state.optimizer_state import load_exactly, put_in_order
from steadystep.training.state.rescheduling import Rescheduler
from steadystep.training.state.serialization import flatten_state
from steadystep.training.state.snapshot import plain
from steadystep.training.state.step_timer import StepTimer
from steadystep.training.state.structure import Structure

Snapshot = dict[str, Any]

RECENT_LINES = 512
MOST_LINES_HELD = 100_000  # about 35 MB


class TrainingState:
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        parts: Mapping[str, Any],
        extras: Mapping[str, Any],
        off_step: Collection[str] = (),
        *,
        is_sharded: bool = False,
    ) -> None:
        """`off_step` names the schedulers among the `parts` that move with something other than the steps."""
        for name, extra in extras.items():
            if not (isinstance(name, str) and hasattr(extra, "state_dict") and hasattr(extra, "load_state_dict")):
                raise Refusal(f"state[{name!r}] needs a string for a name, and state_dict and load_state_dict methods.")
        # Saved without torch.compile's wrapper, so that the weights load into the plain model.
        self.model = torch_private.uncompiled(model)
        self.compiled = any(map(torch_private.is_compiled, model.modules()))
        self.optimizer, self.is_sharded = optimizer, is_sharded
        self._parts = {"model": self.model, **parts, **{f"state[{name!r}]": extra for name, extra in extras.items()}}
        self.extras = extras
        roots = {name: part for name, part in self._parts.items() if isinstance(part, nn.Module)}
        self.modules = {f"{name}.{path}": one for name, root in roots.items() for path, one in root.named_modules()}
        self.named_parameters = _name_parameters(roots, optimizer)
        self.parameters = list(self.named_parameters.values())  # in the same order on every worker
        self._own_count = len(list(self.model.parameters()))  # they come first
        device = self.parameters[0].device if self.parameters else torch.device("cpu")
        optimizers = {f"optimizer {n}" if n else "optimizer": one for n, one in enumerate(members_of(optimizer))}
        self._attributes = Attributes({**self.modules, **optimizers}, device)
        self.frozen = FrozenParameters(roots)
        self.structure = Structure(self.model, optimizer)
        self.used_layers = UsedLayers(self.model)
        self._never_finite = set(_non_finite(self._tensors()))  # such as a mask, or an observer's first minimum
        self._first_settings: Settings | None = settings_of(optimizer.param_groups)  # when the run began
        self.findings, self.evaluations = Findings(), Evaluations()
        self.run_id = uuid.uuid4().hex  # until a peer or run.json has another
        self.step = 0
        self.spare: dict[object, list[torch.Tensor]] = defaultdict(list)  # by layout
        self.loaded_from = ""  # the checkpoint that has the sharded tensors of what was loaded last
        self.is_being_updated = False  # under Optimizer: some weights may be those of the next step
        self.noise, self.step_timer = NoiseScale(), StepTimer()
        self.is_current = False  # whether this is the job's state, not just what the script built
        self.is_as_built = True  # nothing has been loaded into it, even in part, and no step made
        self.epoch_begun: int | None = None  # the last for whose start a framework has called the script's hooks
        self.concluding = False  # training is over, and only the final save is left
        self.left_loop = False  # in the body of its step, which an exception may have cut short
        self.body_has_ended = False  # that one after all: a framework's loop was left within the step after
        # The log's newest lines, by step: whoever becomes the main worker may have to write them.
        self.recent_lines: deque[tuple[int, str]] = deque(maxlen=RECENT_LINES)
        saved = self.snapshot(copy_tensors=False)["parts"]  # refuses unsafe state now, not at the first checkpoint
        for name in saved.keys() - {"model", "optimizer"} if is_sharded else ():
            if any(map(is_dtensor, flatten_state(saved[name])[1].values())):
                raise Refusal(f"sharding Full does not go with sharded tensors outside the model, as in {name}.")
        self.rescheduler = Rescheduler(optimizer, parts, off_step)

    def hold_more_lines(self) -> None:
        """For a log that is written in the background, which may be far behind when its writer is lost."""
        self.recent_lines = deque(self.recent_lines, maxlen=MOST_LINES_HELD)

    def set_memory_aside(self) -> None:
        """For the moments that a peer will send: a transfer into untouched memory takes three times as long."""
        moments = 2 if is_adam_like(self.optimizer) else bool(self.optimizer.defaults.get("momentum"))
        if not (self.optimizer.state or self.is_sharded):
            for spare in (torch.zeros_like(p) for p in self.parameters * moments if p.requires_grad and p.is_cpu):
                self.spare[_layout(spare)].append(spare)

    def spare_like(self, fresh: torch.Tensor) -> torch.Tensor:
        """One of those that were set aside, or else the `fresh` one."""
        return same.pop() if (same := self.spare.get(_layout(fresh))) else fresh

    def move_weights(self) -> None:
        """To fresh memory, after a transfer has failed: a peer that was only frozen may yet write to the old."""
        for parameter in self.parameters:
            if not is_dtensor(parameter):
                parameter.data = parameter.data.clone()

    def sharded_weights(self) -> dict[str, torch.Tensor]:
        """Under `Full`: the entries of the model's state_dict of which each worker has a part."""
        return {key: value for key, value in self.model.state_dict().items() if is_dtensor(value)}

    def snapshot(
        self, *, copy_tensors: bool, frozen: Collection[Place] = (), without: Collection[Place] = ()
    ) -> Snapshot:
        """It lists the `frozen` parameters. Those that it is `without` must be put back before it is loaded."""
        parts = {name: part.state_dict() for name, part in self._parts.items()}
        parts |= {name: copy.copy(parts[name]) for name in {part for part, _, _ in without}}
        for part, key, _ in without:
            del parts[part][key]
        others = [parameter.data for parameter in self.parameters[self._own_count :]]
        name_of = self._name_of()
        return {
            "step": self.step,
            "noise": self.noise.state_dict(),
            "stopwatch": self.step_timer.state_dict(),
            "trainable": [parameter.requires_grad for parameter in self.parameters],
            "other_parameters": plain(others, "parameters", copy_tensors=copy_tensors),
            "names": [name_of[id(parameter)] for parameter in self.parameters],
            "groups": [[name_of[id(p)] for p in group["params"]] for group in self.optimizer.param_groups],
            "attributes": plain(self._attributes.state_dict(), "attributes", copy_tensors=copy_tensors),
            "epoch_begun": self.epoch_begun,
            "first_settings": self._first_settings,
            "findings": self.findings.model_dump_json(),
            "parts": {name: plain(part, name, copy_tensors=copy_tensors) for name, part in parts.items()},
            "evaluations": self.evaluations.state_dict(),
            "frozen": list(frozen),
        }

    def weights(self) -> Mapping[str, Any]:
        weights: Mapping[str, Any] = plain(self.model.state_dict(), "model", copy_tensors=True)
        return weights

    def load(self, snapshot: Snapshot) -> None:
        stored = snapshot["parts"]
        if stored.keys() != self._parts.keys():
            raise Refusal(f"The run's state has {', '.join(stored)}; but this script has {', '.join(self._parts)}.")
        self.loaded_from, self.is_being_updated = snapshot.get("sharded_in", ""), False
        if "sharded_in" in snapshot:  # each worker reads its own part of those afterwards
            stored["model"].update(self.sharded_weights())
        if set(names := snapshot.get("names", ())) == self.named_parameters.keys():  # the first format has none
            self.parameters[:] = [self.named_parameters[name] for name in names]
            put_in_order(self.optimizer, snapshot["groups"], self._name_of())
        for name, part in self._parts.items():
            try:
                load_exactly(part, stored[name]) if part is self.optimizer else part.load_state_dict(stored[name])
            except (RuntimeError, ValueError, KeyError) as error:
                raise Refusal(f"The run's {name} does not fit this script's: {error}") from None
        for parameter, value in zip(self.parameters[self._own_count :], snapshot["other_parameters"], strict=True):
            parameter.data.copy_(value)
        for parameter, trainable in zip(self.parameters, snapshot["trainable"], strict=True):
            parameter.requires_grad_(trainable)
        self.noise.load_state_dict(snapshot["noise"])
        self.step_timer.load_state_dict(snapshot["stopwatch"])
        self._attributes.load_state_dict(snapshot.get("attributes", {}))
        self.findings = Findings.model_validate_json(snapshot.get("findings", "{}"))
        self.step, self.epoch_begun = snapshot["step"], snapshot.get("epoch_begun")
        self._first_settings = snapshot.get("first_settings")
        self.evaluations.load_state_dict(snapshot.get("evaluations", {}))
        self.frozen.loaded(snapshot.get("frozen", ()))

    def tensors_of(self, name: str) -> Iterator[tuple[str, torch.Tensor]]:
        """A parameter, and what the optimizer keeps for it."""
        parameter = self.named_parameters[name]
        yield name, local_part(parameter.data)
        for key, value in sorted(self.optimizer.state.get(parameter, {}).items(), key=lambda item: str(item[0])):
            if isinstance(value, torch.Tensor):
                yield f"the optimizer's {key} of {name}", local_part(value)

    def first_non_finite(self) -> str | None:
        return next((name for name in _non_finite(self._tensors()) if name not in self._never_finite), None)

    def layout(self) -> list[str]:
        """What must be equal on all workers, in words that an error can show."""
        tensors = {name: value for name, value in self.model.state_dict().items() if isinstance(value, torch.Tensor)}
        groups, name_of = self.optimizer.param_groups, self._name_of()
        kinds = " and ".join(type(one).__name__ for one in members_of(self.optimizer))
        return [
            *(f"{name} of shape {tuple(tensors[name].shape)}, {tensors[name].dtype}" for name in sorted(tensors)),
            f"{kinds} with groups of {[len(group['params']) for group in groups]} parameters",
            *sorted(f"{name_of[id(p)]} in group {n}" for n, group in enumerate(groups) for p in group["params"]),
            f"state of {', '.join(sorted(self._parts))}",
        ]

    def _name_of(self) -> dict[int, str]:
        return {id(parameter): name for name, parameter in self.named_parameters.items()}

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name in self.named_parameters:
            yield from self.tensors_of(name)
        yield from self.model.named_buffers()


def without_optimizer_state(snapshot: Snapshot) -> Snapshot:
    """Without what the optimizer keeps for each parameter."""
    optimizer = snapshot["parts"]["optimizer"]
    numbers = {number for group in optimizer["param_groups"] for number in group["params"]}
    rest = {key: value for key, value in optimizer["state"].items() if key not in numbers}
    return snapshot | {"parts": snapshot["parts"] | {"optimizer": optimizer | {"state": rest}}}


def without_shards(snapshot: Snapshot, weights: Collection[str], checkpoint: str = "") -> Snapshot:
    """What all workers of a sharded job have alike. `weights` are the keys of those that are sharded."""
    snapshot = without_optimizer_state(snapshot) | {"sharded_in": checkpoint}
    model = snapshot["parts"]["model"] = copy.copy(snapshot["parts"]["model"])
    for key in weights:
        model.pop(key, None)
    return snapshot


def _layout(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _name_parameters(roots: Mapping[str, nn.Module], optimizer: torch.optim.Optimizer) -> dict[str, nn.Parameter]:
    """The model's, and then any others that the optimizer trains."""
    named = dict(roots["model"].named_parameters())
    known = set(map(id, named.values()))
    others = [p for group in optimizer.param_groups for p in group["params"] if id(p) not in known]
    paths = {id(p): f"{name}.{path}" for name, root in roots.items() for path, p in root.named_parameters()}
    return named | {paths.get(id(p), f"parameter {n} outside the model"): p for n, p in enumerate(others)}


def _non_finite(tensors: Iterator[tuple[str, torch.Tensor]]) -> Iterator[str]:
    for name, tensor in tensors:
        # A sum is quickest, but may overflow by itself.
        is_float = tensor.is_floating_point() and tensor.layout == torch.strided and tensor.itemsize > 1
        if is_float and not tensor.sum().isfinite() and not tensor.isfinite().all():
            yield name
