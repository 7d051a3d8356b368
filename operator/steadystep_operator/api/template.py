"""A job's pod template, and the command that its trainer container runs."""

import contextlib
import re
from itertools import dropwhile
from pathlib import PurePosixPath
from typing import Any

from pydantic import Field, ValidationError

from steadystep.contract.expansion import MAX_TOTAL, TooLong, expand_command, with_expanded
from steadystep_operator.api.model import ClosedModel, OpenModel

TRAINER = "trainer"
BUNDLED_COMMAND = ("python", "-m", "steadystep.workloads.gpt")

_LAUNCHER_PROGRAMS = {"torchrun", "deepspeed", "mpirun", "mpiexec", "horovodrun", "srun", "accelerate-launch"}
_LAUNCHER_MODULES = {
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate.commands.launch",
    "deepspeed.launcher.runner",
}
_SHELLS = {"sh", "bash", "dash", "ash", "zsh"}
_WRAPPERS = {"env", "exec", "nice", "nohup", "time", "tini", "uv", "poetry", "pixi", "run"}


class EnvVar(OpenModel):
    name: str = Field(description="The variable's name.")
    value: str | None = Field(default=None, description="Its value. $(VAR) refers to an earlier variable.")
    value_from: dict[str, Any] | None = Field(default=None, description="Where the kubelet reads its value from.")


class Container(OpenModel):
    name: str = Field(default=TRAINER, description="The container named trainer trains; without one, the first does.")
    image: str | None = Field(
        default=None, description="An image with steadystep installed. By default, the bundled trainer's."
    )
    command: list[str] = Field(
        default_factory=list,
        description="What each worker process runs, such as [python, train.py]. "
        "Only under Recreate may it be a launcher such as torchrun.",
    )
    args: list[str] = Field(default_factory=list, description="Added to the command.")
    env: list[EnvVar] = Field(default_factory=list, description="Set after the STEADYSTEP_ variables.")
    working_dir: str | None = Field(default=None, description="The folder in which the command starts.")

    @property
    def argv(self) -> list[str]:
        return [*self.command, *self.args]


class PodSpec(OpenModel):
    containers: list[Container] = Field(default_factory=list, description="The trainer and its sidecars.")

    @property
    def trainer_index(self) -> int:
        return next((index for index, container in enumerate(self.containers) if container.name == TRAINER), 0)


class PodMetadata(OpenModel):
    labels: dict[str, str] = Field(default_factory=dict, description="Labels for each pod.")
    annotations: dict[str, str] = Field(default_factory=dict, description="Annotations for each pod.")


class PodTemplate(ClosedModel):
    metadata: PodMetadata = Field(default_factory=PodMetadata, description="Metadata for each pod.")
    spec: PodSpec = Field(default_factory=PodSpec, description="Any PodSpec. Fields not listed here are kept.")

    def trainer_container(self, *, with_launcher: bool = False) -> Container:
        """With neither an image nor a command of its own, it runs the bundled trainer."""
        container = self.spec.containers[self.spec.trainer_index] if self.spec.containers else Container()
        if container.image or container.command:
            return container
        command = ["torchrun", *BUNDLED_COMMAND[1:]] if with_launcher else list(BUNDLED_COMMAND)
        return Container.model_validate(container.model_dump() | {"command": command})


def command_problem(container: Container) -> str | None:
    """Why the agent cannot run this container's command, if it cannot."""
    field = f"spec.template.spec.containers[{container.name}].command"
    if not container.command or not container.command[0].strip():
        return f"{field}: required, such as [python, train.py]; the image's own entry point is not used"
    if launcher := _launcher_in(container.argv):
        return (
            f"{field}: {launcher} is a launcher, and Steadystep starts the processes itself; "
            "give the script's own command, such as [python, train.py], or set resizeStrategy to Recreate"
        )
    return None


def text_problem(template: PodTemplate | None) -> str | None:
    """Text that no process can be given. The kubelet fills in $(VAR) with no limit, so no pod may be made with it."""
    pod = (template or PodTemplate()).spec
    containers = [("containers", one) for one in pod.containers]
    given = (pod.model_extra or {}).get("initContainers")
    for one in given if isinstance(given, list) else ():
        with contextlib.suppress(ValidationError):  # the API server refuses the pod
            containers.append(("initContainers", Container.model_validate(one)))
    total = 0
    for kind, container in containers:
        place = f"spec.template.spec.{kind}[{container.name[:100]}]"
        pairs = [(one.name, one.value or "") for one in container.env]
        for field, texts in (("command", container.command), ("args", container.args), ("env", map("".join, pairs))):
            if any("\0" in text for text in texts):
                return f"{place}.{field}: holds a NUL character"
        try:
            variables = with_expanded({}, pairs)
            total += sum(map(len, (*variables.values(), *expand_command(container.argv, variables))))
            if total > MAX_TOTAL:
                raise TooLong("the pod's commands and variables together", MAX_TOTAL)
        except TooLong as error:
            return f"{place}: {error}"
    return None


def _launcher_in(words: list[str]) -> str | None:
    words = list(dropwhile(lambda word: PurePosixPath(word).name in _WRAPPERS or re.match(r"-|\w+=", word), words))
    if not words:
        return None
    program, arguments = PurePosixPath(words[0]).name, words[1:]
    if program in _LAUNCHER_PROGRAMS:
        return program
    if program == "accelerate" and arguments[:1] == ["launch"]:
        return "accelerate launch"
    if program in _SHELLS:
        script = _value_of(r"-[a-z]*c", arguments) or ""
        lines = re.split(r"[;&|\n]+", script.replace("\\\n", " "))
        return next(filter(None, (_launcher_in(line.split()) for line in lines)), None)
    if program.startswith("python") and (module := _value_of("-m", arguments)) in _LAUNCHER_MODULES:
        return module
    return None


def _value_of(option: str, arguments: list[str]) -> str | None:
    """An interpreter's own option. What follows the name of a script belongs to the script."""
    for position, argument in enumerate(arguments[:-1]):
        if re.fullmatch(option, argument):
            return arguments[position + 1]
        if argument.endswith((".py", ".sh")):
            break
    return None
