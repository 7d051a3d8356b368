"""`python -m steadystep.relaunch COMMAND...`, started by the agent."""

import os
import signal
import sys

from steadystep.relaunch.fork_server import ForkServer
from steadystep.relaunch.preloading import preload


def main() -> None:
    command = sys.argv[1:]
    preload(command)
    fork_server = ForkServer()
    # Only now: the script may have to set variables before torch is imported, and a fork must not see any thread.
    from steadystep.relaunch.standby import Standby

    code = Standby(command, fork_server).run()
    if code < 0:  # end as the script did, which is what the agent reports
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


main()
