"""`steadystep-agent -- COMMAND...`: the first process of a replica."""

import os
import signal
import sys


def main() -> None:
    # Before the imports, which take a while: a container's first process ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    import asyncio

    from steadystep.agent.agent import Agent
    from steadystep.agent.commands import under_standby
    from steadystep.contract import env

    command = sys.argv[2:]
    if sys.argv[1:2] != ["--"] or not command or env.TOKEN not in os.environ:
        print("steadystep-agent is started by the operator or by `steadystep run`, not by hand.", file=sys.stderr)
        sys.exit(2)
    if env.job_settings(os.environ).resize_strategy == "Relaunch":
        command = under_standby(command)
    code = asyncio.run(Agent(command, dict(os.environ)).run())
    sys.exit(128 - code if code < 0 else code)
