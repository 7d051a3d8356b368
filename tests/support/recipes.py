"""Runs the recipes through the library, and through a plain torch loop."""

import copy
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

from support.training import Lab, assert_same_experiment, batches_of
from training import recipes

STEPS, BATCH = 12, 10


class RecipeLab(Lab):
    def __init__(self, folder, python):
        super().__init__(folder, python, str(Path(recipes.__file__).with_name("recipe_worker.py")))

    def train(self, recipe, micro=None, script=None, steps=STEPS, **job):
        return self.run({"recipe": recipe, **(script or {})}, BATCH, micro, duration={"steps": steps}, **job)

    def train_roughly(self, recipe, micro=None, script=None, kill=5, **job):
        """At one worker, three and two. The main one is killed in the body of a step."""
        run = self.train(recipe, micro, {"kill": kill, **(script or {})}, resize="3:3,8:2", **job)
        assert (self.folder / "notes/killed").exists()
        assert [run.column("worldSize")[at] for at in (0, 3, -1)] == [1, 3, 2]
        return run


@dataclass
class Reference:
    problem: recipes.Recipe
    batches: list
    rates: list = field(default_factory=list)
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    metrics: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)  # by step
    held_out_losses: dict = field(default_factory=dict)  # likewise


def plain_loop(name, rate_after=None, steps=STEPS):
    """One process, the whole batch at once, and nothing of the library."""
    recipe = getattr(recipes, name)()
    model, optimizers = recipe.model, recipe.optimizers
    found = Reference(recipe, batches_of(recipes.SAMPLES, BATCH, steps=steps))
    schedulers = [recipe.scheduler(one, steps) for one in optimizers if recipe.scheduler]
    if rate_after:
        first = optimizers[0].param_groups[0]["lr"]
        schedulers = [torch.optim.lr_scheduler.LambdaLR(one, lambda k: rate_after(k) / first) for one in optimizers]

    def held_out_loss():
        return recipe.loss(model, torch.arange(20)).item()

    for number, ids in enumerate(found.batches, start=1):
        model.zero_grad()
        batch = recipe.encode(model, torch.tensor(ids)) if recipe.encode else torch.tensor(ids)
        with torch.no_grad():
            found.metrics.append({name: _mean(value) for name, value in recipe.metrics(model, batch).items()})
        (loss := recipe.loss(model, batch)).backward()
        found.losses.append(loss.item())
        found.rates.append(optimizers[0].param_groups[0]["lr"])
        found.norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.max_grad_norm).item())
        for one in (*optimizers, *schedulers):
            one.step()
        recipe.after_step(number, held_out_loss)
        if not recipe.encode and name != "LargeAdapters":
            found.weights[number], found.held_out_losses[number] = copy.deepcopy(model.state_dict()), held_out_loss()
    return found


def assert_same(run, reference):
    assert_same_experiment(run, reference)
    assert run.column("gradNorm") == pytest.approx(reference.norms, rel=1e-8)
    assert run.column("metrics") == [pytest.approx(metrics, abs=1e-9) for metrics in reference.metrics]


def _mean(value):
    return float(value[0] / value[1] if isinstance(value, tuple) else value)
