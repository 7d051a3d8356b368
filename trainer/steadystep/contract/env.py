"""The environment variables of a job's processes."""

import uuid
from collections.abc import Mapping

from steadystep.contract.batch import full_step_plan
from steadystep.contract.schedule import known_warmup_steps
from steadystep.contract.settings import Experiment, JobSettings
from steadystep.contract.timeline import known_total_steps
from steadystep.contract.timeouts import Timeouts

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
TIMEOUTS = "STEADYSTEP_INTERNAL_TIMEOUTS"  # optional: Timeouts as JSON. The coordinator reads it from its own env
NEEDS_GPU = "STEADYSTEP_INTERNAL_NEEDS_GPU"  # optional: 1 if a worker that finds no GPU must fail
SHARE_GPUS = "STEADYSTEP_INTERNAL_SHARE_GPUS"  # optional: 1 lets the workers of a local run outnumber its GPUs
NO_LOGS = "STEADYSTEP_INTERNAL_NO_LOGS"  # optional: if set, the workers' output is not kept in the output folder
# From an agent to its workers:
AGENT = "STEADYSTEP_INTERNAL_AGENT"  # "port:secret", on loopback
LAUNCH = "STEADYSTEP_INTERNAL_LAUNCH"  # under Relaunch: the Report that the script carries on from

AGENT_PORT = 29470
TORCHRUN_PORT = 29500


def job_settings(variables: Mapping[str, str]) -> JobSettings:
    return JobSettings.model_validate_json(variables[SETTINGS])


def timeouts(variables: Mapping[str, str]) -> Timeouts:
    return Timeouts.model_validate_json(variables.get(TIMEOUTS, "{}"))


def shares_gpus(variables: Mapping[str, str]) -> bool:
    return variables.get(SHARE_GPUS) == "1"


def gpu_sharing_env(variables: Mapping[str, str]) -> dict[str, str]:
    """For one new process. NCCL refuses two ranks on one GPU, unless it takes them for two hosts."""
    return {"NCCL_HOSTID": uuid.uuid4().hex, "NCCL_SOCKET_IFNAME": "lo"} if shares_gpus(variables) else {}


def replica_shape(variables: Mapping[str, str]) -> tuple[int, int]:
    """The number of replicas, and of workers in each."""
    replicas = int(variables[NUM_NODES])
    return replicas, int(variables[WORLD_SIZE]) // replicas


def plan_env(
    experiment: Experiment, replicas: int, workers_per_replica: int, node_rank: int, *, exact: bool = False
) -> dict[str, str]:
    figures = plan_figures(experiment, replicas, workers_per_replica, node_rank, exact=exact)
    return {PREFIX + name: str(value) for name, value in figures.items()}


def plan_figures(
    experiment: Experiment, replicas: int, workers_per_replica: int, node_rank: int, *, exact: bool
) -> dict[str, int]:
    """The public figures for one replica at one size. Those not yet known are left out."""
    world_size = replicas * workers_per_replica
    plan = full_step_plan(experiment, replicas, workers_per_replica, exact=exact)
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
    return {name: value for name, value in figures.items() if value is not None}


def rank_env(replicas: int, workers_per_replica: int, node_rank: int, local_rank: int) -> dict[str, str]:
    """A process's place, as torchrun would tell it."""
    places = {
        "RANK": node_rank * workers_per_replica + local_rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": node_rank,
        "WORLD_SIZE": replicas * workers_per_replica,
        "LOCAL_WORLD_SIZE": workers_per_replica,
    }
    return {name: str(value) for name, value in places.items()}


def torchrun_env(replicas: int, workers_per_replica: int, node_rank: int, host: str, port: int) -> dict[str, str]:
    """Under Recreate: the defaults of torchrun's flags. A replica of one process can also do without torchrun."""
    meeting = {"MASTER_ADDR": host, "MASTER_PORT": str(port)}
    flags = {"NNODES": replicas, "NPROC_PER_NODE": workers_per_replica, "NODE_RANK": node_rank, **meeting}
    alone = rank_env(replicas, 1, node_rank, 0) | meeting if workers_per_replica == 1 else {}
    return {f"PET_{name}": str(value) for name, value in flags.items()} | alone
