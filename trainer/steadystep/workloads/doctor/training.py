"""A small Bitwise job that grows, loses a replica and shrinks, and is then made again by one worker."""

import contextlib
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator, Mapping
from itertools import groupby, zip_longest
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from steadystep.contract import env
from steadystep.contract.doctor import STAGES, STEPS_IN_A_STAGE, Facts, Finding, Scale, tell
from steadystep.contract.output import COMPLETED, Completion
from steadystep.contract.steplog import STEP_LOG, StepRecord
from steadystep.training.run import Run
from steadystep.workloads.gpt.model import GPT, VOCABULARY

_CONTEXT = 16
_IDLE_SECONDS = 0.2
_DIFFERS = (
    "If the workers have different models of GPU, that is the cause: keep a Bitwise job on one, with a nodeSelector. "
    "Otherwise a device is faulty or Steadystep is: send the output of `-o json` with a bug report."
)


class Itinerary:
    """Counts the steps that were made at the size of their stage. It is state, so a joiner knows how far the job is."""

    def __init__(self) -> None:
        self.steps = 0

    def state_dict(self) -> dict[str, int]:
        return {"steps": self.steps}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.steps = state["steps"]


def train_and_compare() -> None:
    itinerary, output = Itinerary(), Path(os.environ[env.OUTPUT_DIR])
    run = _new_run(itinerary)
    try:
        _train(run, itinerary)
        if run.is_main:
            with tempfile.TemporaryDirectory() as fixed:
                _train_alone(Path(fixed), steps=len(_steps(output)))
                tell(compare(output, Path(fixed)))
    finally:
        if run.is_main:
            shutil.rmtree(output, ignore_errors=True)  # the claim may be the user's own


def compare(resized: Path, fixed: Path) -> Finding:
    ours, theirs = _steps(resized), _steps(fixed)
    sizes = [size for size, _ in groupby(step.world_size for step in ours)]
    hashes = [Completion.model_validate_json((one / COMPLETED).read_bytes()).weights_sha256 for one in (resized, fixed)]
    facts: Facts = {"steps": len(ours), "worldSizes": sizes, "weightsSha256": hashes}
    course = f"{len(ours)} steps on {' -> '.join(map(str, sizes))} workers"
    pairs = enumerate(zip_longest(map(_essence, ours), map(_essence, theirs)), start=1)
    differences = [f"at step {number}: {mine} against {other}" for number, (mine, other) in pairs if mine != other]
    if differences or hashes[0] != hashes[1]:
        message = f"{course} differ from a fixed run {differences[0] if differences else 'in their final weights'}"
        return Finding(check="training", status="failed", message=message, advice=_DIFFERS, facts=facts)
    message = f"{course}, through a grow, a kill and a shrink, match a fixed run bit for bit"
    return Finding(check="training", status="ok", message=message, facts=facts)


def _train(run: Run, itinerary: Itinerary) -> None:
    workers = int(os.environ["LOCAL_WORLD_SIZE"])
    is_first_joiner = None
    for step in run.train(_loss):
        if is_first_joiner is None:
            is_first_joiner = itinerary.steps == STEPS_IN_A_STAGE
        if step.world_size != workers * STAGES[itinerary.steps // STEPS_IN_A_STAGE]:
            time.sleep(_IDLE_SECONDS)  # every step that is made meanwhile must be made again
            continue
        itinerary.steps += 1
        stage, steps_into_it = divmod(itinerary.steps, STEPS_IN_A_STAGE)
        if steps_into_it:
            continue
        if stage == len(STAGES):
            run.stop()
        elif STAGES[stage] != STAGES[stage - 1]:
            tell(Scale(replicas=STAGES[stage]))
        elif is_first_joiner:
            os.kill(os.getpid(), signal.SIGKILL)


def _train_alone(output: Path, steps: int) -> None:
    with _outside_the_job(output):
        run = _new_run(Itinerary())
        for step in run.train(_loss):
            if step.number == steps:
                run.stop()


@contextlib.contextmanager
def _outside_the_job(output: Path) -> Iterator[None]:
    """With the job's settings, and no agent. A new process would have to share this one's GPU."""
    before = dict(os.environ)
    del os.environ[env.AGENT]
    os.environ.update(env.rank_env(1, 1, 0, 0) | {env.WORLD_SIZE: "1", env.OUTPUT_DIR: str(output)})
    try:
        yield
    finally:
        os.environ.update(before)


def _new_run(itinerary: Itinerary) -> Run:
    """With dropout and clipping, which are the hardest to make the same at any size."""
    torch.manual_seed(0)
    model = GPT(layers=1, width=32, heads=2, context=_CONTEXT, dropout=0.1)
    windows = torch.randint(VOCABULARY, (1000, _CONTEXT + 1))
    optimizer = torch.optim.AdamW(model.parameters())
    return Run(model, optimizer, windows, max_grad_norm=0.1, state={"itinerary": itinerary})


def _loss(model: nn.Module, windows: Tensor) -> Tensor:
    return functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def _steps(output: Path) -> list[StepRecord]:
    return [StepRecord.model_validate_json(line) for line in (output / STEP_LOG).read_bytes().splitlines()]


def _essence(step: StepRecord) -> str:
    return f"loss {step.loss}, lr {step.lr} and data {step.data_digest[:12]}"
