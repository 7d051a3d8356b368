"""Combines a script's arguments with its job's settings."""

import os
import uuid
from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from pydantic import ValidationError
from pydantic.alias_generators import to_snake

from steadystep.contract import env
from steadystep.contract.settings import DataOrder, Experiment, JobSettings, Sharding, Verification
from steadystep.store import Location, job_output, locate
from steadystep.training.base.errors import Refusal

_CHOICES = {"verification": Verification, "sharding": Sharding}  # a job that leaves one out lets its script make it


@dataclass(frozen=True)
class RunOptions:
    job: JobSettings  # its experiment has `samples` filled in
    output_dir: Location | None
    overridden: tuple[str, ...]  # the script's arguments that lost to the job's
    order_values: "array[int] | None" = None  # which the output folder keeps

    @property
    def experiment(self) -> Experiment:
        return self.job.experiment

    @property
    def sharding(self) -> Literal["Optimizer", "Full"] | None:
        return None if self.job.sharding == "None" else self.job.sharding

    @property
    def verifies(self) -> bool:
        return self.job.verification != "Disabled"

    @property
    def enforces(self) -> bool:
        return self.job.verification in (None, "Enforce")


def resolve_options(
    arguments: Mapping[str, Any],
    output_dir: str | os.PathLike[str] | None,
    samples: int | None,
    order: DataOrder | None = None,
    order_values: "array[int] | None" = None,
) -> RunOptions:
    """`arguments` are named like the fields of Experiment, or are among `_CHOICES`; None means not given.

    A stream has no `samples`, unless the job gives them.
    """
    given = {name: value for name, value in arguments.items() if value is not None}
    choices = {name: given.pop(name) for name in _CHOICES if name in given}
    for name, choice in choices.items():
        if choice not in (allowed := get_args(_CHOICES[name])):
            raise Refusal(f"{name} must be one of {', '.join(allowed)}, not {choice!r}.")
    if env.SETTINGS not in os.environ:
        folder = output_dir or os.environ.get(env.OUTPUT_DIR)
        experiment = _validated({**given, "samples": samples, "order": order})
        path = locate(folder, "output_dir").absolute() if folder else None
        alone = JobSettings(
            job_id=uuid.uuid4().hex,
            experiment=experiment,
            shared_output=False,
            balance=False,
            **choices,
        )
        return RunOptions(alone, path, (), order_values)

    job = env.job_settings(os.environ)
    if samples and job.experiment.samples not in (None, samples):
        raise Refusal(f"spec.data.samples is {job.experiment.samples}, but the dataset has {samples} samples.")
    settings = {
        **job.experiment.model_dump(by_alias=False),
        "samples": samples or job.experiment.samples,
        "order": order,
    }
    if settings["max_micro_batch_size"] is None:
        settings["max_micro_batch_size"] = given.get("max_micro_batch_size")
    overridden = [
        f"{name}={value!r} (the job has {settings[name]!r})" for name, value in given.items() if settings[name] != value
    ]
    for name, choice in choices.items():
        if getattr(job, name) is None:
            job = JobSettings.model_validate(dict(job) | {name: choice})
        elif choice != getattr(job, name):
            overridden.append(f"{name}={choice!r} (the job has {getattr(job, name)!r})")
    job_folder = job_output(os.environ)
    if output_dir and locate(output_dir, "output_dir").absolute() not in (
        job_folder,
        locate(os.environ[env.OUTPUT_DIR]),
    ):
        overridden.append(f"output_dir={os.fspath(output_dir)!r} (the job has {str(job_folder)!r})")
    return RunOptions(job.with_experiment(_validated(settings)), job_folder, tuple(overridden), order_values)


def _validated(settings: Mapping[str, Any]) -> Experiment:
    try:
        return Experiment.model_validate(settings)
    except ValidationError as invalid:
        problems = [
            f"{to_snake(str(error['loc'][0]))}: {error['msg']}" if error["loc"] else error["msg"]
            for error in invalid.errors()
        ]
        text = "; ".join(problem.removeprefix("Value error, ") for problem in problems)
        raise Refusal(f"The arguments of steadystep.Run are wrong: {text}.") from None
