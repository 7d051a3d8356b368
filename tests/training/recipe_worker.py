"""A user's script for one of the recipes. The env variable SCRIPT says which, and how."""

import json
import os
import signal
from pathlib import Path

import recipes
import torch

import steadystep
from steadystep.training.comm.group import Group

script = json.loads(os.environ["SCRIPT"])
notes, recipe = Path(script["notes"]), getattr(recipes, script["recipe"])()
HELD_OUT = list(range(20))


def note(kind, **fields):
    with (notes / f"{kind}.jsonl").open("a") as file:
        file.write(json.dumps({"pid": os.getpid(), **fields}) + "\n")


def counting(group, outgoing, incoming, send_and_receive=Group.send_and_receive):
    note("received", bytes=sum(one.data.nbytes for one in incoming))
    return send_and_receive(group, outgoing, incoming)


def loss_fn(model, batch):
    metrics = script.get("bad_metrics") or recipe.metrics(model, batch)
    return steadystep.Loss(recipe.loss(model, batch), metrics=metrics)


def held_out_loss():
    return run.evaluate(HELD_OUT, loss_fn)["loss"]


Group.send_and_receive = counting
if script.get("other_base") and os.environ["RANK"] != "0":
    recipe.model[1].base.weight.data.add_(1)
run = steadystep.Run(
    recipe.model,
    recipe.optimizers,
    list(range(recipes.SAMPLES)),
    scheduler=recipe.scheduler,
    max_grad_norm=recipe.max_grad_norm,
    state=recipe.state,
    **script.get("run", {}),
)
if script.get("evaluates"):
    held_out_loss()
for step in run.train(loss_fn, encode=recipe.encode):
    note("steps", step=step.number, grad_norm=step.grad_norm, metrics=step.metrics)
    recipe.after_step(step.number, held_out_loss)
    if script.get("evaluates"):
        held_out_loss()
    if step.number == script.get("kill") and run.is_main and not (notes / "killed").exists():
        (notes / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
if script.get("evaluates"):
    run.evaluate(HELD_OUT, lambda model, ids: {"last": recipe.loss(model, ids)})
if run.is_main and "average" in recipe.state:
    torch.save({"average": recipe.state["average"].state_dict()}, notes / "state.pt")
