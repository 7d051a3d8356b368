"""The environment variables of a job's processes."""

import re
from collections.abc import Mapping

from steadystep.contract.batch import BatchPlan, plan_batch
from steadystep.contract.schedule import known_warmup_steps
from steadystep.contract.settings import Experiment
from steadystep.contract.timeline import known_total_steps

PREFIX = "STEADYSTEP_"
OUTPUT_DIR = "STEADYSTEP_OUTPUT_DIR"
WORLD_SIZE = "STEADYSTEP_WORLD_SIZE"
NUM_NODES = "STEADYSTEP_NUM_NODES"

# The rest is plumbing, not for users. From the coordinator's side to an agent:
SETTINGS = "STEADYSTEP_INTERNAL_SETTINGS"  # JobSettings as JSON
TOKEN = "STEADYSTEP_INTERNAL_TOKEN"  # what the coordinator must present
HOST = "STEADYSTEP_INTERNAL_HOST"  # the address that the agent and its workers listen on
MEMBER = "STEADYSTEP_INTERNAL_MEMBER"  # this replica's name in generations
NODE_RANK = "STEADYSTEP_INTERNAL_NODE_RANK"  # its expected place, for RANK at launch
LISTEN_FD = "STEADYSTEP_INTERNAL_LISTEN_FD"  # optional: a listening socket, in place of AGENT_PORT
LIFELINE_FD = "STEADYSTEP_INTERNAL_LIFELINE_FD"  # optional: a pipe whose end means that the launcher is gone
REPORT_FILE = "STEADYSTEP_INTERNAL_REPORT_FILE"  # optional: where to leave the last Report, as JSON under 4 KiB
# From an agent to its workers:
AGENT = "STEADYSTEP_INTERNAL_AGENT"  # "port:secret", on loopback

AGENT_PORT = 29470

_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")


def full_step_plan(experiment: Experiment, world_size: int) -> BatchPlan:
    return plan_batch(
        experiment.global_batch_size, world_size, experiment.max_micro_batch_size, fixed_cuts=experiment.bitwise
    )


def plan_env(experiment: Experiment, replicas: int, workers_per_replica: int, node_rank: int) -> dict[str, str]:
    """The public figures for one replica at one size. Those not yet known are left out."""
    world_size = replicas * workers_per_replica
    plan = full_step_plan(experiment, world_size)
    first_rank = node_rank * workers_per_replica
    total = known_total_steps(experiment)
    warmup = known_warmup_steps(experiment.learning_rate, total)
    figures = {
        "GLOBAL_BATCH_SIZE": experiment.global_batch_size,
        "NODE_BATCH_SIZE": sum(plan.shares[first_rank : first_rank + workers_per_replica]),
        "MICRO_BATCH_SIZE": plan.micro_batch_size,
        "ACCUMULATION_STEPS": plan.accumulation_steps,
        "TOTAL_STEPS": total,
        "WARMUP_STEPS": warmup,
        "WORLD_SIZE": world_size,
        "NUM_NODES": replicas,
        "SEED": experiment.seed,
        # Accelerate advances a prepared scheduler once for each process.
        "ACCELERATE_TOTAL_STEPS": None if total is None else total * world_size,
        "ACCELERATE_WARMUP_STEPS": None if warmup is None else warmup * world_size,
    }
    return {PREFIX + name: str(value) for name, value in figures.items() if value is not None}


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Fill in $(VAR) as the kubelet does: $$ is a dollar sign, and an unknown name stays as written."""
    return _REFERENCE.sub(lambda found: "$" if found[1] is None else variables.get(found[1], found[0]), text)


def escape(text: str) -> str:
    """Make text come out of `expand`, or the kubelet, unchanged."""
    return text.replace("$", "$$")
