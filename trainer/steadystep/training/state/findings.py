"""What the checks have found so far. It travels and is saved with the state."""

from pydantic import BaseModel, ConfigDict


class Probe(BaseModel):
    """What a worker made of the first few samples, at the state of one step."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    step: int
    start: int = 0  # the first of its positions in the data order
    samples: int
    hardware: str
    on_gpu: bool
    epsilon: float  # of the coarsest type that it was computed in
    data: tuple[float, float] | None = None  # a checksum of the batch but for its floats, and a weighted sum of those
    loss: float | None = None  # None where it could not be computed, like the next
    gradient: float | None = None  # its norm
    random: bool = False  # it drew from a global generator
    error: str | None = None


class Findings(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    verified_step: int = 0  # the last at which all workers were seen to hold the same state
    probe_samples: int = 0
    probe: Probe | None = None  # the newest
    repeatable: bool = True  # whether a probe of the same state gives the same result
    losses_differ: bool = False  # between workers that hold the same weights, which has been told
    non_finite_steps: int = 0
    non_finite_in_a_row: int = 0
