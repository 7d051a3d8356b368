"""Starts a command in a fork of this process as it is now, with all that it has imported."""

import contextlib
import gc
import json
import os
import signal
import socket
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import NoReturn

from steadystep.relaunch.script import become


class ForkServer:
    """A server that has no threads, and runs one command at a time. Its command dies when this process does."""

    def __init__(self) -> None:
        ours, theirs = (Connection(end.detach()) for end in socket.socketpair())
        gc.freeze()  # or each fork's first collection would copy every page
        if os.fork() == 0:
            ours.close()
            os.setpgid(0, 0)  # the agent kills the standby's group, and the server must live to clear up
            _serve(theirs)
        theirs.close()
        self.connection = ours  # readable once the command has ended
        self.pid = 0

    def start(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        self.connection.send_bytes(json.dumps([list(command), dict(variables)]).encode())
        self.pid = int(self.connection.recv_bytes())

    def kill(self) -> None:
        _kill_group(self.pid)

    def wait(self) -> int:
        """The exit code; negative for a signal."""
        return int(self.connection.recv_bytes())


def _serve(standby: Connection) -> NoReturn:
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake.fileno())
    with contextlib.suppress(EOFError, OSError):
        while True:
            command, variables = json.loads(standby.recv_bytes())
            if (pid := os.fork()) == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for end in (standby, woken, wake):
                    end.close()
                os.setpgid(0, 0)
                become(command, variables)
            try:
                with contextlib.suppress(OSError):  # both sides set it, so that it holds whichever runs first
                    os.setpgid(pid, pid)
                standby.send_bytes(str(pid).encode())
                while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    if standby in wait([standby, woken]):
                        raise EOFError
                    woken.recv(4096)
            finally:
                _kill_group(pid)  # whatever it left behind may hold a GPU
            standby.send_bytes(str(os.waitstatus_to_exitcode(ended[1])).encode())
    os._exit(0)


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
