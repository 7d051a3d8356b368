"""One replica group of one process. Its gradients travel as one flat tensor."""

import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

import problem
import torch
from torchft import Manager, ProcessGroupGloo

model, optimizer, dataset = problem.build()


def load(state):
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])


store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
manager = Manager(
    pg=ProcessGroupGloo(timeout=timedelta(seconds=5 if problem.SIZE == "small" else 60)),
    load_state_dict=load,
    state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
    min_replica_size=1,
    rank=0,
    world_size=1,
    store_addr="127.0.0.1",
    store_port=store.port,
    replica_id=f"replica_{os.getpid()}",
    hostname="127.0.0.1",
    use_async_quorum=False,  # a share of a fixed global batch is known only once the quorum is
    heartbeat_interval=timedelta(milliseconds=50),
)
Path(f"{os.environ['STEP_TIMES']}.{os.getpid()}").touch()
stopping = []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))

while not stopping:
    manager.start_quorum()
    optimizer.zero_grad()
    rank, world_size = manager.participating_rank() or 0, max(1, manager.num_participants())
    problem.loss_fn(model, problem.share_of(dataset, manager.current_step(), rank, world_size)).backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    manager.allreduce(flat).wait()
    if manager.should_commit():
        for gradient, part in zip(gradients, flat.split([one.numel() for one in gradients]), strict=True):
            gradient.copy_(part.view_as(gradient))
        optimizer.step()
        problem.note_step(manager.current_step(), rank)
sys.stdout.flush()
os._exit(0)
