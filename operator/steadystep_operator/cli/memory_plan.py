"""What `steadystep plan --parameters` shows: each worker's memory for a model's state, at several sizes."""

from collections.abc import Iterator
from typing import get_args

from steadystep.contract.memory import StateSize, gibibytes
from steadystep.contract.model import JsonModel
from steadystep.contract.settings import Sharding
from steadystep_operator.cli.base.errors import UsageError

_MOST_PARAMETERS = 1e15
_BYTES_EACH = StateSize(weights=4, gradients=4, optimizer=8)  # fp32, and AdamW
_WORKERS = (1, 2, 4, 8, 16, 32, 64)


class SizeMemory(JsonModel):
    workers: int
    bytes_by_sharding: dict[Sharding, int]


def plan_memory(parameters: float, *also: int) -> list[SizeMemory]:
    """`also` has more numbers of workers."""
    if not 1 <= parameters <= _MOST_PARAMETERS:
        raise UsageError(f"--parameters: should be from 1 to {_MOST_PARAMETERS:g}, such as 7e9, not {parameters:g}")
    size = StateSize(*(parameters * each for each in _BYTES_EACH))
    return [
        SizeMemory(
            workers=workers,
            bytes_by_sharding={one: round(size.for_each_worker(one, workers)) for one in get_args(Sharding)},
        )
        for workers in sorted({*_WORKERS, *also})
    ]


def describe_memory(sizes: list[SizeMemory]) -> Iterator[str]:
    yield "Each worker's memory by sharding, for weights, gradients and AdamW's state in fp32, without activations"
    yield f"{'Workers':<15}" + "".join(f"{name:<15}" for name in get_args(Sharding)).rstrip()
    for one in sizes:
        cells = (f"{gibibytes(size):<14} " for size in one.bytes_by_sharding.values())
        yield f"{one.workers:<15}{''.join(cells)}".rstrip()
