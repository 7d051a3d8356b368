"""A stand-in for `python` whose scripts run in forks of one process that has done the slow imports.

    python warm_python.py FOLDER [MODULE...]     makes the program FOLDER/python, and leaves its servers running

Each script still gets a real process, with its caller's arguments, env, folder and descriptors. It gets the SIGTERM and
SIGINT of the stand-in, and dies with it. But it is no child of the caller, and does not unload its modules at the end:
a test of either needs the real interpreter.
"""

import atexit
import contextlib
import fcntl
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback
from pathlib import Path

LIGHT_MODULES = ("steadystep.agent.main", "steadystep_operator.cli.main", "steadystep_operator.local.job")
# It runs for every process of every job, so it keeps to the modules that are built in.
STAND_IN = """#!{python} -IS
import _signal, _socket, marshal, posix, sys

descriptors = []
for number in range(256):
    try:
        posix.fstat(number)
        descriptors.append(number)
    except OSError:
        pass
server = _socket.socket(_socket.AF_UNIX)
needs_no_torch = sys.argv[1].endswith("/steadystep") or "steadystep.agent" in sys.argv[2:4]
server.connect({folder!r} + ("/light" if needs_no_torch else "/heavy"))
rights = b"".join(number.to_bytes(4, sys.byteorder) for number in descriptors)
request = marshal.dumps((sys.argv[1:], posix.getcwd(), posix.environ, descriptors))
server.sendmsg([len(request).to_bytes(4)], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)])
server.sendall(request)
for number in descriptors[3:]:
    posix.close(number)
for number in (_signal.SIGTERM, _signal.SIGINT):
    _signal.signal(number, lambda number, _: server.send(bytes([number])))
code = int(server.recv(8) or -_signal.SIGKILL)
if code < 0:
    if code != -_signal.SIGKILL:
        _signal.signal(-code, _signal.SIG_DFL)
    posix.kill(posix.getpid(), -code)
posix._exit(code)
"""


def main(folder, *modules):
    Path(folder, "python").write_text(STAND_IN.format(python=sys.executable, folder=folder))
    Path(folder, "python").chmod(0o755)
    sys.executable = f"{folder}/python"
    # A fork takes as long as its process is large, so `steadystep` and its agents have a server without torch.
    for name, imported in (("light", LIGHT_MODULES), ("heavy", modules)):
        if os.fork() == 0:
            become(*serve(f"{folder}/{name}", imported))


def serve(address, modules):
    """Until stdin ends. Returns only in a fork, with what that is to run."""
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError:
            traceback.print_exc()  # and serve on, or the tests would wait for ever in place of failing
    gc.freeze()
    listener, (woken, wake), callers = socket.socket(socket.AF_UNIX), socket.socketpair(), {}
    listener.bind(address)
    listener.listen(64)
    wake.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    os.write(1, b"ready\n")
    while (ready := select.select([sys.stdin, woken, *callers, listener], [], [])[0][0]) is not sys.stdin:
        if ready is woken:
            woken.recv(4096)
            report_endings(callers)
        elif ready is not listener:
            pass_signal_on(ready, callers)
        elif request := read_request(caller := listener.accept()[0]):
            if (pid := os.fork()) == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for own in (listener, woken, wake, caller, *callers):
                    own.close()
                return request
            callers[caller] = pid
            for descriptor in request[-1].values():
                os.close(descriptor)
    for pid in callers.values():
        os.kill(pid, signal.SIGKILL)
    os._exit(0)


def read_request(caller):
    """None if the stand-in was killed before it had said it all."""
    length, received, _, _ = socket.recv_fds(caller, 4, 256)
    try:
        *request, numbers = marshal.loads(caller.recv(int.from_bytes(length), socket.MSG_WAITALL))
    except EOFError:
        for descriptor in (*received, caller.detach()):
            os.close(descriptor)
        return None
    return *request, dict(zip(numbers, received, strict=True))


def pass_signal_on(caller, callers):
    number = b""
    with contextlib.suppress(OSError):
        number = caller.recv(1)
    os.kill(callers[caller], number[0] if number else signal.SIGKILL)
    if not number:
        del callers[caller]
        caller.close()


def report_endings(callers):
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            for caller in [caller for caller, pid in callers.items() if pid == ended[0]]:
                del callers[caller]
                with caller, contextlib.suppress(OSError):
                    caller.sendall(str(os.waitstatus_to_exitcode(ended[1])).encode())


def become(arguments, folder, variables, descriptors):
    os.setsid()
    moved = {number: fcntl.fcntl(own, fcntl.F_DUPFD, 256) for number, own in descriptors.items()}
    for own in descriptors.values():
        os.close(own)
    for number, own in moved.items():
        os.dup2(own, number)
        os.close(own)
    os.chdir(folder)
    os.environb.clear()
    os.environb.update(variables)
    sys.stdout.reconfigure(line_buffering=True)
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    code = 0
    try:
        run(*arguments)
    except SystemExit as leaving:
        code = leaving.code or 0
    except BaseException as error:
        code, sys.last_value = 1, error
        sys.excepthook(*sys.exc_info())
    if not isinstance(code, int):
        print(code, file=sys.stderr)
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(code if isinstance(code, int) else 1)


def run(*arguments):
    safe_path = arguments[0] == "-P"
    first, *rest = arguments[1:] if arguments[0] in ("-P", "-u") else arguments
    if first == "-c":  # from Python 3.14, multiprocessing starts a server this way
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
        return
    sys.argv = rest if first == "-m" else [first, *rest]
    if not safe_path:
        sys.path.insert(0, str(Path.cwd() if first == "-m" else Path(first).resolve().parent))
    if first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(str(Path(first).absolute()), run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
