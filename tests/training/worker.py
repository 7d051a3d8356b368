"""A user's training script. The env variable SCRIPT says what it trains, and which mishaps it meets."""

import contextlib
import errno
import functools
import json
import math
import os
import signal
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import kinds_of_data
import large_problems
import problems
import psutil
import simulated_device
import torch
from tqdm import tqdm

import steadystep
from steadystep.data import Stream
from steadystep.training.base import torch_private
from steadystep.training.base.errors import GroupBroken
from steadystep.training.checks.probe import Prober
from steadystep.training.comm.group import Group
from steadystep.training.elastic import transaction
from steadystep.training.elastic.preloading import Preload
from steadystep.training.optim.several import as_one
from steadystep.training.sharding import fitting, update
from steadystep.training.storage import tensor_files

script = json.loads(os.environ["SCRIPT"])
rank = int(os.environ.get("RANK", 0))
script |= script.get("on_rank", {}).get(str(rank), {})
notes = Path(script["notes"])
problem = (vars(problems) | vars(large_problems))[script["problem"]](script["samples"])
current_step = None  # a joiner learns it from its first step
probing = is_preloading = False
if script.get("simulated"):
    simulated_device.install()


def note(kind, **fields):
    with (notes / f"{kind}.jsonl").open("a") as file:
        file.write(json.dumps({"pid": os.getpid(), "rank": rank, **fields}) + "\n")


def mishap(place):
    """Each happens once for each rank that it names, so that a replacement is spared."""
    for number, planned in enumerate(script.get("mishaps", [])):
        marker = notes / f"mishap-{number}-{rank}"
        if (planned["in"], planned["step"]) == (place, current_step) and rank in planned["ranks"]:
            if marker.exists() and not planned.get("always"):
                continue
            marker.touch()
            if planned["do"].startswith("SIG"):
                os.kill(os.getpid(), signal.Signals[planned["do"]])
            elif planned["do"] == "raise":
                raise ZeroDivisionError("the script's own fault")
            elif planned["do"] == "wait for the test":
                while not (notes / "go on").exists():
                    time.sleep(0.01)
            elif planned["do"] == "sleep":
                time.sleep(script["seconds_asleep"])  # stands for a long evaluation
            elif planned["do"] == "hang":
                threading.Event().wait()
            elif planned["do"].startswith("flip"):
                flip_a_bit(*planned["do"].split()[1:])
            elif planned["do"] == "fail the collective":
                simulated_device.fail_next_collective()
            elif planned["do"] == "exit":
                sys.exit(0)
            elif planned["do"] == "out of memory":
                raise torch.OutOfMemoryError
            else:
                return planned["do"]
    return None


def ordered_mishap():
    """One that a test has asked of this process while it runs."""
    if not script.get("takes_orders"):
        return None
    try:
        order = (notes / f"order-{os.getpid()}").rename(notes / f"taken-{os.getpid()}").read_text()
    except FileNotFoundError:
        return None
    if order == "hang":
        threading.Event().wait()
    elif order.startswith("flip"):
        flip_a_bit(*order.split()[1:])
    return order


def flip_a_bit(kind, bit="20"):
    """In the last element of the first layer's weight, or of the first moment that this worker holds."""
    weights = list(problem.model.parameters())
    held = (one for weight in weights for one in optimizer.state.get(weight, {}).values() if one.dim())
    tensor = weights[0].data if kind == "weight" else next(held, weights[0].data)
    tensor.numpy().reshape(-1).view(f"u{tensor.itemsize}")[-1] ^= 1 << int(bit)


@contextlib.contextmanager
def apart_from_training(prober, without_trace=Prober._without_trace):
    global probing
    probing = True
    with without_trace(prober):
        try:
            yield
        finally:
            probing = False


def take_memory(share):
    """Of an eighth of a GPU, to which this process is held since others use the card too."""
    torch.cuda.set_per_process_memory_fraction(1 / 8)
    limit = torch.cuda.mem_get_info()[1] / (1 if script.get("simulated") else 8)
    torch.empty(int(share * limit), dtype=torch.uint8, device="cuda")


def device_notes():
    waits, simulated_device.waits[:] = simulated_device.waits[:], []
    return {
        "waits": waits,
        "calls": simulated_device.calls,
        "pinned": simulated_device.pinned_bytes,
        "error_handling": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING"),
    }


def compiler(graph, inputs):
    note("compiled", step=current_step)
    return (
        graph.forward if script["compile"] is True else torch._dynamo.lookup_backend(script["compile"])(graph, inputs)
    )


def loss_fn(model, batch):
    if probing:
        note("probes", batch=batch.tolist())
        return problem.loss(model, batch)
    if len(batch) > script.get("fits", len(batch)):
        raise torch.OutOfMemoryError
    if "memory_for_samples" in script:
        take_memory(len(batch) / script["memory_for_samples"])
    simulated_device.keep_busy(script.get("device_seconds", 0))
    time.sleep(script.get("seconds_a_sample", 0) * len(batch))  # stands for a larger model
    loss = problem.loss(model, batch)
    if not batch.is_cuda:  # reading it would be a wait
        note("passes", batch=batch.tolist(), drawn=torch.rand(()).item() if script.get("draw") else None)
    if factor := {"overflow": 1e30, "nan": math.nan}.get(mishap("forward") or ordered_mishap()):
        return loss * factor
    if isinstance(loss, torch.Tensor):
        loss.register_hook(lambda gradient: mishap("backward"))
    return loss


def metric_fn(model, batch):
    mishap("evaluate")
    note("scored", batch=batch.tolist(), training=model.training, drawn=torch.rand(()).item())
    return {"loss": problem.loss(model, batch), "even": (batch[batch % 2 == 0].sum(), (batch % 2 == 0).sum())}


def vote_that_may_not_arrive(*arguments, hold_vote=transaction.hold_vote):
    tally = hold_vote(*arguments)
    if mishap("vote") == "miss":
        raise GroupBroken("the connection was lost before the last message")
    return tally


def save_with_mishaps(value, file, save=tensor_files.save_tensors):
    plan, marker = script.get("saving", {}).get(str(value.get("step"))), notes / "died-saving"
    if plan == "wait for step 15":
        step_15_reached.wait()
    if plan == "take 1.5 s":
        note("saves")
        time.sleep(1.5)  # stands for a large model
    save(value, Path("/dev/full") if plan == "disk full" else file)
    if plan == "die" and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


step_15_reached = threading.Event()
Prober._without_trace = apart_from_training
tensor_files.save_tensors = save_with_mishaps
torch.set_num_threads(script.get("threads", 1))
if script.get("other_data"):
    stock_sample = type(problem.dataset).__getitem__
    type(problem.dataset).__getitem__ = lambda dataset, index: stock_sample(dataset, (index + 1) % len(dataset))
if script.get("other_shards"):
    kinds_of_data.shards_of = lambda numbers, stock=kinds_of_data.shards_of: [part[::-1] for part in stock(numbers)]
if script.get("shuffled"):
    problem.dataset.reverse()


def transfer_with_mishaps(group, outgoing, incoming, send_and_receive=Group.send_and_receive):
    mishap("transfer")
    if incoming:
        note(
            "received",
            senders=[operation.peer for operation in incoming],
            bytes=sum(operation.data.nbytes for operation in incoming),
            preloading=is_preloading,
        )
    return send_and_receive(group, outgoing, incoming)


def follow_with_mishaps(*arguments, follow=Preload.follow):
    """For a joiner, a step is here the number of the part."""
    global is_preloading, current_step
    is_preloading, current_step = True, (current_step or 0) + 1
    mishap("preload")
    follow(*arguments)
    is_preloading = False


def send_with_mishaps(preload, *arguments, send=Preload.send):
    global current_step
    step, current_step = current_step, preload.steps_left
    mishap("parts left")
    current_step = step
    send(preload, *arguments)


def decide_with_mishaps(*arguments, decide=update.ShardedUpdate.decide, **options):
    decision = decide(*arguments, **options)
    if mishap("decision") == "miss":
        raise GroupBroken("the connection was lost before the last message")
    return decision


def share_with_mishaps(*arguments, share=update.share_weights):
    mishap("new weights")
    share(*arguments)
    if mishap("all weights") == "miss":
        raise GroupBroken("the connection was lost before the last message")


def without_space(*arguments, call, **options):
    is_planned = current_step in range(*script["no_space"].get("steps", [0])) and not (notes / "go on").exists()
    if is_planned or (notes / "disk full").exists():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return call(*arguments, **options)


if name := script.get("no_space", {}).get("in"):
    setattr(os, name, functools.partial(without_space, call=getattr(os, name)))
Group.send_and_receive = transfer_with_mishaps
Preload.follow, Preload.send = follow_with_mishaps, send_with_mishaps
update.ShardedUpdate.decide, update.share_weights = decide_with_mishaps, share_with_mishaps
if "memory" in script:
    fitting.memory_of_worker = lambda device: script["memory"]
if "listens_on" in script:
    torch_private.gloo_options = mock.Mock(side_effect=RuntimeError(script["listens_on"]))
os.environ["STEADYSTEP_OUTPUT_DIR"] = script.get("output") or os.environ.get("STEADYSTEP_OUTPUT_DIR", "")
if "device_limit" in script:  # as the operator would set it for this pod's GPU product
    settings = json.loads(os.environ["STEADYSTEP_INTERNAL_SETTINGS"]) | {"deviceMicroBatchSize": script["device_limit"]}
    os.environ["STEADYSTEP_INTERNAL_SETTINGS"] = json.dumps(settings)
note("started", member=os.environ.get("STEADYSTEP_INTERNAL_MEMBER"))
if (awaited := script.get("replacements_wait_for_step")) and (notes / "steps.jsonl").exists():
    while f'"step": {awaited},' not in (notes / "steps.jsonl").read_text():
        time.sleep(0.01)
transaction.hold_vote = vote_that_may_not_arrive
model = problem.model
if script["problem"] == "Wide":
    model[0].weight.register_hook(lambda gradient: mishap("first layer"))
optimizer = as_one(problem.optimizer)
optimizer.param_groups[0].update(script.get("optimizer", {}))
if script.get("count_sums"):
    Group.start_sum = lambda *arguments, start_sum=Group.start_sum: note("sums") or start_sum(*arguments)
if script.get("compile"):
    model = torch.compile(model, backend=compiler)
if script.get("other_hardware"):
    torch.backends.cpu.get_cpu_capability = lambda: "Abacus"
dataset, order = kinds_of_data.DATA[script["data"]](script["samples"]) if "data" in script else (problem.dataset, None)
run = steadystep.Run(
    model,
    problem.optimizer,
    dataset,
    order=order,
    scheduler=problems.SCHEDULERS.get(script.get("scheduler")),
    max_grad_norm=problem.max_grad_norm,
    state=problem.state,
    **script.get("run", {}),
)


def failing(steps):
    for step in steps:
        if step.number == 3:
            raise ConnectionError("the tracker is down")
        yield step


wrappers = {
    "failing": failing,
    None: lambda steps: steps,
    "bar": tqdm,
    "held": lambda steps: map(lambda step: step, steps),  # noqa: C417
}
steps = wrappers[script.get("wrapper")](run.train(loss_fn))
for step in steps:
    current_step = step.number
    mishap("before the body")
    problem.after_step(step.number)
    optimizer.param_groups[0].update(script.get("set_in_loop", {}).get(str(step.number), {}))
    children = [child.pid for child in psutil.Process().children()] if script.get("watch") else None
    sockets = psutil.Process().net_connections() if script.get("watch") else []
    usage = psutil.Process() if script.get("measure") else None
    note(
        "steps",
        step=step.number,
        lr=step.lr,
        skipped=step.skipped,
        next_rates=[group["lr"] for group in optimizer.param_groups],
        holds=[index for index, one in enumerate(model.parameters()) if optimizer.state.get(one)],
        world_size=step.world_size,
        is_main=run.is_main,
        children=children,
        addresses=[socket.laddr.ip for socket in sockets],
        descriptors=usage and usage.num_fds(),
        memory=usage and usage.memory_info().rss,
        device=run.device.type,
        **(device_notes() if script.get("simulated") else {}),
    )
    if step.number == 15:
        step_15_reached.set()
    action = mishap("body")
    if action == "break":
        break
    if action == "stop":
        run.stop()
    if action == "spoil":
        next(model.parameters()).data.fill_(math.nan)
    if action == "clamp":
        next(model.parameters()).data.clamp_(-0.1, 0.1)
    if action == "evaluate" or step.number in script.get("evaluate_at", []):
        held_out = problem.dataset[:-3]
        held_out = Stream(kinds_of_data.shards_of(held_out), iter) if script.get("data") == "stream" else held_out
        note("metrics", step=step.number, **run.evaluate(held_out, metric_fn))
    current_step += 1
mishap("below the loop")
note("after", is_main=run.is_main, saved=(notes.parent / "output/model.pt").exists())
if run.is_main:
    torch.save({name: part.state_dict() for name, part in problem.state.items()}, notes / "state.pt")
