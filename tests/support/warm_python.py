"""Runs scripts in forks of one process that has already imported torch, which saves seconds for every worker.

    python warm_python.py serve SOCKET [MODULE...]
    python -S warm_python.py SOCKET SCRIPT      behaves like `python SCRIPT`

Each script still gets a real process of its own, with its caller's env, folder and output, and ends with its caller.
"""

import json
import os
import signal
import socket
import sys


def call(address, script):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], [1, 2])
        server.sendall(json.dumps([script, os.getcwd(), dict(os.environ)]).encode() + b"\n")  # noqa: PTH109
        code = int(server.makefile().readline() or -signal.SIGKILL)
    if code < 0:
        os.kill(os.getpid(), -code)
    sys.exit(code)


def serve(address, *modules):
    import gc
    import importlib

    import torch
    import torch._dynamo

    import steadystep.training.run  # noqa: F401

    for module in modules:
        importlib.import_module(module)
    torch.set_num_threads(1)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen(64)
    print("ready", flush=True)
    while True:
        caller, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return supervise(caller)
        caller.close()


def supervise(caller):
    import contextlib
    import threading

    _, outputs, _, _ = socket.recv_fds(caller, 1, 2)
    script, folder, variables = json.loads(caller.makefile().readline())
    pid = os.fork()
    if pid == 0:
        caller.close()
        return become(script, folder, variables, outputs)

    def end_with_the_caller():
        with contextlib.suppress(OSError):
            caller.recv(1)
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=end_with_the_caller, daemon=True).start()  # conda's Python has no pidfd_open to select on
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(OSError):
        caller.sendall(f"{code}\n".encode())
    os._exit(0)


def become(script, folder, variables, outputs):
    import runpy

    for number, output in enumerate(outputs, start=1):
        os.dup2(output, number)
        os.close(output)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.stdout.reconfigure(line_buffering=True)
    sys.argv = [script]
    sys.path[0] = os.path.dirname(script)  # noqa: PTH120
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1] == "serve" else call(*sys.argv[1:])
