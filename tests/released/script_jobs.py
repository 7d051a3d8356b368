"""Runs train.py as a job, on a release or on today's code."""

import json
from pathlib import Path

from support.jobs import finish, job_file, start


def script_command(python):
    """Behind `env`, or Relaunch would start its standby in the warm interpreter too, and so with today's code."""
    return ["env", *python, str(Path(__file__).with_name("train.py"))]


def run_job(tree, output, command, *flags, env=None, **spec):
    job = job_file(output.parent, command, env, **spec)
    process = start([tree.programs / "steadystep", "run", job, "--output", output, *flags], env=tree.env)
    return finish(process, output)


def env_seen(tree, output, rank):
    """By the last worker to start at this rank. Fails unless that worker ran this tree's library."""
    library, variables = json.loads((output / f"seen-by-{rank}.json").read_text())
    assert Path(library).is_relative_to(tree.root)
    return variables
