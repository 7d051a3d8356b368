"""The two ends of the ranges that pyproject.toml declares."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FRAMEWORKS = ("accelerate", "transformers", "trl", "peft", "lightning", "deepspeed", "diffusers")
_OF_EVERY_JOB = (*PROJECT["optional-dependencies"]["trainer"], *PROJECT["dependencies"])
PACKAGES = (*(Requirement(line).name for line in _OF_EVERY_JOB), *FRAMEWORKS)


@dataclass(frozen=True)
class Environment:
    name: str
    python: str
    pins: dict[str, str]  # what follows `==`. Of any other package, pip takes the newest that it may


def declared_range(package, project=PROJECT):
    lists = (project["dependencies"], *project["optional-dependencies"].values())
    requirements = [Requirement(line) for lines in lists for line in lines]
    ranges = {one.specifier for one in requirements if one.name == package}
    if len(ranges) != 1:
        raise ValueError(f"{package} must have one range in all extras, and has {sorted(map(str, ranges))}")
    return ranges.pop()


def oldest(project=PROJECT):
    pins = {name: _bound(name, declared_range(name, project), ">=") for name in PACKAGES}
    return Environment("oldest", _bound("Python", SpecifierSet(project["requires-python"]), ">="), pins)


def newest(project=PROJECT):
    cap = Version(_bound("torch", declared_range("torch", project), "<"))
    return Environment("newest", pythons(project)[-1], {"torch": f"{cap.major}.{cap.minor - 1}.*"})


def pythons(project=PROJECT):
    prefix = "Programming Language :: Python :: "
    return sorted((line.removeprefix(prefix) for line in project["classifiers"] if prefix + "3." in line), key=Version)


def _bound(name, specifiers, operator):
    for specifier in specifiers:
        if specifier.operator == operator:
            return specifier.version
    raise ValueError(f"{name} needs a bound with {operator}, or that end of its range cannot be tested")
