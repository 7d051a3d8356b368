"""The env of one launch: the pod's own, with the figures of the generation."""

import ipaddress
import os
import socket

import torch

from steadystep.contract import env
from steadystep.contract.expansion import with_expanded
from steadystep.contract.messages import Generation


def launch_env(generation: Generation, rank: int, store_port: int) -> dict[str, str]:
    job = env.job_settings(os.environ)
    replicas, workers = len(generation.seats), int(os.environ["LOCAL_WORLD_SIZE"])
    node_rank, local_rank = divmod(rank, workers)
    limit = generation.max_micro_batch_size or job.experiment.max_micro_batch_size
    experiment = job.experiment.with_micro_limit(limit)
    on_device = experiment.with_micro_limit(job.device_micro_batch_size or limit)
    variables = {
        **_defaults(),
        **os.environ,
        env.SETTINGS: job.with_experiment(experiment).model_dump_json(),
        **env.plan_env(on_device, replicas, workers, node_rank),
        **env.rank_env(replicas, workers, node_rank, local_rank),
        "MASTER_ADDR": generation.seats[0].host,
        "MASTER_PORT": str(store_port),
        # As under torchrun: the store is already being served, and a framework starts no processes of its own.
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RUN_ID": job.job_id,
    }
    return with_expanded(variables, job.derived_env)


def _defaults() -> dict[str, str]:
    defaults = {}
    if not torch.cuda.is_available():
        defaults["ACCELERATE_USE_CPU"] = "true"  # or each process would train alone
    if ipaddress.ip_address(os.environ[env.HOST]).is_loopback:
        loopback = socket.if_indextoname(1)
        defaults |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return defaults
