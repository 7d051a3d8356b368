"""One of two processes, on two nodes if there are two, that check their own machine and then each other."""

import contextlib
import os
import shutil
from pathlib import Path

from steadystep.contract import env
from steadystep.contract.doctor import Address, Finding, tell
from steadystep.workloads.doctor import host, storage
from steadystep.workloads.doctor.peer import Blocked, Peer, await_address, listen
from steadystep.workloads.doctor.transport import Workers


def run_probe(side: int, count: int, folder: Path, address_file: Path, seconds: int) -> None:
    own_host = os.environ[env.HOST]
    with contextlib.ExitStack() as cleanup:
        workers = cleanup.enter_context(contextlib.closing(Workers(side, count, own_host, seconds)))
        tell(host.check_compiler())
        tell(host.check_shared_memory(Path("/dev/shm")))
        backend = workers.check_devices()

        listener = cleanup.enter_context(listen(own_host))
        tell(Address(host=own_host, port=listener.getsockname()[1]))
        try:
            peer = cleanup.enter_context(contextlib.closing(Peer(listener, await_address(address_file))))
        except Blocked as blocked:
            tell(blocked.finding)
            return
        tell(Finding(check="ports", status="ok", message="each side reaches the other on a port chosen at random"))

        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        for finding in storage.check_storage(folder, peer, is_writer=side == 0):
            tell(finding)

        backends = {backend, peer.exchange(backend)}
        if None not in backends:
            own_store = own_host, workers.store_port
            other_store = peer.exchange(own_store)
            store_host, store_port = other_store if side else own_store
            finding = workers.check_transport("nccl" if backends == {"nccl"} else "gloo", store_host, store_port)
            if side == 0 or finding.status == "failed":
                tell(finding)
