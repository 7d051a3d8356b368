from itertools import accumulate, pairwise

import pytest
import torch

from steadystep.contract.order import EpochOrder
from support.training import batches_of, cosine, plain_loop, script
from training.problems import NoisyRegression

SAMPLES, BASE, LENGTH = 3001, 8, 1500
PROBLEM = script("NoisyRegression", SAMPLES)


def run_adaptive(lab, problem, scaling=None, **spec):
    adaptive = {"maxGlobalSize": 256, "scaling": scaling}
    return lab.run(problem, BASE, 64, adaptive=adaptive, duration={"steps": LENGTH}, **spec)


def batches_in(run):
    """Each epoch's order, cut as the log says. Fails unless that takes every sample once an epoch."""
    batches = []
    for epoch in sorted(set(run.column("epoch"))):
        order, sizes = list(EpochOrder(SAMPLES, 0, epoch)), [one["samples"] for one in run.log if one["epoch"] == epoch]
        assert sum(sizes) == SAMPLES or (epoch == run.log[-1]["epoch"] and sum(sizes) < SAMPLES)
        batches += [order[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]
    return batches


def weight(line):
    return max(line["samples"], BASE) / line["globalBatchSize"]


def replayed(run):
    """A plain loop with the logged batches and rates, in which Adam's second moment decays by progress."""
    problem = NoisyRegression(SAMPLES)
    for line, ids in zip(run.log, batches_in(run), strict=True):
        problem.optimizer.param_groups[0].update(lr=line["lr"], betas=(0.9, 0.999 ** line["lrFactor"] ** 2))
        problem.optimizer.zero_grad()
        (weight(line) * problem.loss(problem.model, torch.tensor(ids))).backward()
        problem.optimizer.step()
    return problem.model.state_dict()


def held_out_loss(weights):
    problem = NoisyRegression(SAMPLES)
    problem.model.load_state_dict(weights)
    with torch.no_grad():
        errors = problem.model(problem.held_out).squeeze(1) - problem.noisy_targets(problem.held_out)
    return errors.square().mean().item()


def test_the_batch_follows_the_noise_through_two_resizes_and_the_schedule_ends_with_training(lab):
    run = run_adaptive(lab, PROBLEM, learningRate={"schedule": "Cosine", "peak": 0.005}, resize="60:3,120:2")
    log, schedule = run.log, cosine(0.005, LENGTH)

    progress = [0, *run.column("progress")]
    assert progress[-2] < progress[-1] == LENGTH
    assert lab.notes("steps")[-1]["next_rates"] == [0]
    for line, (before, after) in zip(log, pairwise(progress), strict=True):
        noise, size = line.get("noiseScale", 0), line["globalBatchSize"]
        gain = (noise / BASE + 1) / (noise / size + 1)
        assert after == pytest.approx(min(before + max(1, gain * weight(line)), LENGTH))
        assert line["lr"] == pytest.approx(schedule(before) * gain**0.5)
    torch.testing.assert_close(run.weights, replayed(run), rtol=0, atol=1e-9)

    sizes, noises = run.column("globalBatchSize"), [line["noiseScale"] for line in log if "noiseScale" in line]
    assert [log[step]["worldSize"] for step in (59, 60, 120)] == [1, 3, 2]
    assert noises[-1] > 4 * noises[0]
    assert sizes[0] == BASE < 4 * BASE <= sizes[-1] <= 256
    fixed = plain_loop(PROBLEM, batches_of(SAMPLES, BASE, steps=LENGTH), schedule).problem.model.state_dict()
    print(f"{len(log)} steps; held out {held_out_loss(run.weights):.4f} against {held_out_loss(fixed):.4f}")
    assert len(log) < LENGTH / 2
    assert held_out_loss(run.weights) == pytest.approx(held_out_loss(fixed), rel=0.02)


def test_a_scripts_own_scheduler_runs_on_progress_through_a_stop(lab):
    problem = {**PROBLEM, "scheduler": "one_cycle"}
    run_adaptive(lab, problem, "SquareRoot", resize="70:0")
    run = run_adaptive(lab, problem, "SquareRoot")

    scheduled = plain_loop(problem, [[0]] * LENGTH).rates
    for line, before in zip(run.log, [0, *run.column("progress")], strict=False):
        assert line["lr"] == pytest.approx(scheduled[int(before)] * (line["globalBatchSize"] / BASE) ** 0.5)
    assert run.log[-1]["progress"] == LENGTH
    assert run.log[69]["globalBatchSize"] == run.log[70]["globalBatchSize"]
    assert batches_in(run)
