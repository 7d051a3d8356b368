"""One job whose steps are made with the checks or without, as a seeded coin says."""

import json
import os
import random
import time
from pathlib import Path
from statistics import mean

import problem

import steadystep
from steadystep.training.base.options import RunOptions
from steadystep.training.elastic.transaction import StepTransaction

coin, checked = random.Random(0), True
steps, ballots = {True: [], False: []}, {True: [], False: []}


def timed_digest(step, begin_digest=StepTransaction.begin_digest):
    started = time.perf_counter()
    begin_digest(step)
    step.digest_seconds = getattr(step, "digest_seconds", time.perf_counter() - started)


def timed_ballot(step, *arguments, ballot=StepTransaction.ballot):
    """All that the checks add to a step is in these two."""
    started = time.perf_counter()
    result = ballot(step, *arguments)
    ballots[checked].append(time.perf_counter() - started + step.digest_seconds)
    return result


StepTransaction.begin_digest, StepTransaction.ballot = timed_digest, timed_ballot
RunOptions.verifies = property(lambda _: checked)
run, before = steadystep.Run(*problem.build()), 0
for step in run.train(problem.loss_fn):
    now = time.perf_counter()
    if step.number > 4 and step.number % 32:  # not those that warm up or measure the noise
        steps[checked].append(now - before)
    checked, before = coin.random() < 0.5, now
if run.is_main:
    added = mean(ballots[True][2:]) - mean(ballots[False][2:])
    Path(os.environ["RESULTS"]).write_text(json.dumps({"with": steps[True], "without": steps[False], "added": added}))
