"""A sharded job's checkpoint, of which each worker writes one file."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from steadystep.store import create_file, locate
from steadystep.training.base.dtensors import is_dtensor
from steadystep.training.comm.group import Group
from steadystep.training.state.parameter_state import StateLayout, take_apart
from steadystep.training.state.serialization import flatten_state, identity, readable_name
from steadystep.training.state.training_state import Snapshot, TrainingState, without_optimizer_state
from steadystep.training.storage.checkpoints import Draft
from steadystep.training.storage.safetensors_files import write_safetensors
from steadystep.training.storage.stored_state import INDEX


def write_shards(
    group: Group,
    state: TrainingState,
    snapshot: Snapshot,
    first_holder_of: Collection[str] | None,
    opening: Callable[[], contextlib.AbstractContextManager[Draft | None]],
) -> bool:
    """Collective. Only the main worker calls `opening`. False if that found nothing to save.

    An OSError on any worker is raised on all. Under `Full` nobody is the `first_holder_of` anything.
    """
    with contextlib.ExitStack() as stack:
        with _failing_together(group):
            draft = None if group.rank else stack.enter_context(opening())
        if not (folder := group.gather_bytes(str(draft.path if draft else "").encode())[0].decode()):
            return False
        outline, common = flatten_state(without_optimizer_state(snapshot), _name_in_checkpoint)
        tensors, layouts = _own_part(group, state, common, first_holder_of)
        name = f"shard-{group.rank:05d}.safetensors"
        with _failing_together(group), create_file(locate(folder) / name) as file:
            sha256 = write_safetensors(tensors, file)
        texts = group.gather_bytes(json.dumps([name, sha256, list(tensors), layouts]).encode())
        with _failing_together(group):
            if draft:
                _write_index(draft, outline, _names_of_weights(outline), [json.loads(text) for text in texts])
            stack.close()
    return True


def _own_part(
    group: Group, state: TrainingState, common: Mapping[str, torch.Tensor], first_holder_of: Collection[str] | None
) -> tuple[dict[str, torch.Tensor], dict[str, StateLayout]]:
    """Under `Full` it is collective: a tensor is gathered for its writer, who keeps it on the host."""
    loads, own, layouts = [0] * group.size, dict[str, torch.Tensor](), dict[str, StateLayout]()

    def next_writer(tensor: torch.Tensor) -> int:
        rank = loads.index(min(loads))
        loads[rank] += tensor.numel()
        return rank

    def take(name: str, tensor: Any, writer: int) -> None:
        whole = tensor.full_tensor() if is_dtensor(tensor) else tensor
        if writer == group.rank:
            own[name] = whole.cpu() if is_dtensor(tensor) else whole

    weights = {identity(one) for one in state.model.parameters() if one.numel()}
    for name in sorted(common):
        is_alike_on_all = name.startswith("model/") and (is_dtensor(common[name]) or identity(common[name]) in weights)
        take(name, common[name], next_writer(common[name]) if is_alike_on_all else 0)
    for name in sorted(state.named_parameters if first_holder_of is None else first_holder_of):
        if kept := state.optimizer.state.get(parameter := state.named_parameters[name]):
            writer = next_writer(parameter) if first_holder_of is None else group.rank
            layout, tensors = take_apart(kept, name)
            layouts |= {name: layout} if writer == group.rank else {}
            for one, tensor in zip(layout.tensors, tensors, strict=True):
                take(one.name, tensor, writer)
    return own, layouts


def _write_index(draft: Draft, outline: Any, weights: Mapping[str, str], written: list[Any]) -> None:
    index = {
        "version": 1,
        "files": {file: names for file, _, names, _ in written},
        "weights": weights,
        "optimizer": {name: layout for *_, layouts in written for name, layout in layouts.items()},
        "state": outline,
    }
    if missing := [file for file in index["files"] if not (draft.path / file).exists()]:
        raise OSError(f"{missing[0]} is not where the main worker looks: all workers must share the output folder")
    with create_file(draft.path / INDEX) as file:
        file.write(text := json.dumps(index).encode())
    draft.sha256 |= {INDEX: hashlib.sha256(text).hexdigest()} | {file: sha256 for file, sha256, *_ in written}


def _name_in_checkpoint(path: tuple[object, ...]) -> str:
    name = readable_name(path)
    return name.removeprefix("parts/") if name.startswith("parts/model/") else name


def _names_of_weights(outline: Any) -> dict[str, str]:
    for key in ("parts", "model"):
        outline = dict(outline[1])[key]
    return {key: value[1] for key, value in outline[1] if isinstance(value, list) and value[0] == "tensor"}


@contextlib.contextmanager
def _failing_together(group: Group) -> Iterator[None]:
    own = None
    try:
        yield
    except OSError as error:
        own = error
    problems = group.gather_bytes(repr(own).encode() if own else b"")
    if own:
        raise own
    if failed := [rank for rank, text in enumerate(problems) if text]:
        raise OSError(f"worker {failed[0]} met {problems[failed[0]].decode()}")
