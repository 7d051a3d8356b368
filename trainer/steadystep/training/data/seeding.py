"""Seeds the global generators of torch, numpy and `random`."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def seed_generators(seed: int, device: torch.device = CPU) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    # All three are Mersenne Twisters: each gets other bits, or they would draw related numbers.
    np.random.seed(seed >> 32)
    random.seed(seed)


def torch_generator_state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def host_generators() -> tuple[Any, Any, Any]:
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def restore_host_generators(states: tuple[Any, Any, Any]) -> None:
    torch.set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])


def generator_states(device: torch.device) -> object:
    """Equal for as long as nothing is drawn from any of them."""
    return torch_generator_state(device).numpy().tobytes(), pickle.dumps(np.random.get_state()), random.getstate()


@contextlib.contextmanager
def generators_preserved(device: torch.device) -> Iterator[None]:
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
