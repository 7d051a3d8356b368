"""`steadystep-agent -- COMMAND...`: the first process of a replica."""

import asyncio
import os
import sys

from steadystep.agent.agent import Agent
from steadystep.agent.commands import under_standby
from steadystep.contract import env


def main() -> None:
    command = sys.argv[2:]
    if sys.argv[1:2] != ["--"] or not command or env.TOKEN not in os.environ:
        print("steadystep-agent is started by the operator or by `steadystep run`, not by hand.", file=sys.stderr)
        sys.exit(2)
    if env.job_settings(os.environ).resize_strategy == "Relaunch":
        command = under_standby(command)
    code = asyncio.run(Agent(command, dict(os.environ)).run())
    sys.exit(128 - code if code < 0 else code)
