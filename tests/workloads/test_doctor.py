"""The checks of `steadystep doctor`, each against the fault that it is for."""

import contextlib
import errno
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from steadystep.contract import env
from steadystep.contract.doctor import Address
from steadystep.contract.output import COMPLETED, Completion
from steadystep.contract.steplog import STEP_LOG, StepRecord
from steadystep.workloads.doctor import host, peer, storage
from steadystep.workloads.doctor.training import compare
from steadystep.workloads.doctor.transport import describe_transport
from support.jobs import wait_until

pytestmark = pytest.mark.unit

LOOPBACK = "127.0.0.1"


def address_of(listener):
    return Address(host=LOOPBACK, port=listener.getsockname()[1])


def storage_findings(*folders):
    """By check. Both sides must find the same."""

    def side(number):
        with contextlib.closing(peer.Peer(listeners[number], address_of(listeners[1 - number]))) as other:
            return list(storage.check_storage(folders[number], other, is_writer=number == 0))

    with peer.listen(LOOPBACK) as first, peer.listen(LOOPBACK) as second, ThreadPoolExecutor() as pool:
        listeners = first, second
        writers, readers = pool.map(side, (0, 1))
    assert [one.status for one in writers] == [one.status for one in readers]
    return {finding.check: finding for finding in writers}


def test_storage_that_is_not_shared(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_VISIBLE_SECONDS", 0.2)
    found = storage_findings(tmp_path / "a", tmp_path / "b")
    assert (found["storage"].status, found["renames"].status) == ("failed", "ok")
    assert found["storage"].message.startswith("not shared")
    assert "ReadWriteMany" in found["storage"].advice


def test_storage_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    (finding,) = storage_findings(*[tmp_path / "file/folder"] * 2).values()
    assert (finding.status, finding.message) == ("failed", f"{tmp_path}/file/folder cannot be written: Not a directory")


def test_storage_that_refuses_to_rename(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(Path, "replace", refuse)
    assert storage_findings(tmp_path, tmp_path)["renames"].message == "a rename failed: Function not implemented"


def test_storage_that_renames_a_folder_file_by_file(tmp_path, monkeypatch):
    looked, listing = threading.Event(), Path.iterdir

    def look(folder):
        entries = list(listing(folder))
        looked.set()
        return iter(entries)

    def copy(source, destination):
        if source.is_dir():
            destination.mkdir()
            wait_until(looked.is_set)
            shutil.copytree(source, destination, dirs_exist_ok=True)
        else:
            source.rename(destination)

    monkeypatch.setattr(Path, "iterdir", look)
    monkeypatch.setattr(Path, "replace", copy)
    found = storage_findings(tmp_path, tmp_path)["renames"]
    assert (found.status, found.message[:20]) == ("failed", "not atomic: a folder")


def test_a_port_that_is_closed(monkeypatch):
    monkeypatch.setattr(peer, "_CONNECT_SECONDS", 0.2)
    with peer.listen(LOOPBACK) as own, socket.socket() as deaf:
        deaf.bind((LOOPBACK, 0))
        with pytest.raises(peer.Blocked) as blocked:
            peer.Peer(own, address := address_of(deaf))
    assert blocked.value.finding.message.startswith(f"TCP port {address.port} of {LOOPBACK} is blocked")


def test_shared_memory_that_is_small_or_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_ENOUGH_SHM_MIB", 2**50)
    assert host.check_shared_memory(tmp_path).status == "warning"
    assert host.check_shared_memory(tmp_path / "none").status == "failed"


def test_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert host.check_compiler().message == "there is no C compiler"


def nccl_log(*lines):
    return "".join(f"pod:7:31 [0] NCCL {line}\n" for line in ("INFO Channel 00/02 : 0 1", *lines))


# In the formats of net.cc, p2p.cc and shm.cc, in NCCL's src/transport.
@pytest.mark.parametrize(
    ("line", "transport"),
    [
        ("00/0 : 0[0] -> 1[0] [send] via NET/IB/3/GDRDMA(PCI)/Shared", "NET/IB/GDRDMA"),
        ("01/0 : 1[0] -> 0[0] [receive] via NET/IB/0", "NET/IB"),
        ("00/0 : 0[0] -> 9[1] [send] via NET/AWS Libfabric/2(1)/GDRDMA", "NET/AWS Libfabric/GDRDMA"),
        ("12/0 : 0[0] -> 1[1] via P2P/CUMEM/read", "P2P/CUMEM"),
        ("00/0 : 0[0] -> 1[1] via P2P/direct pointer", "P2P/direct pointer"),
        ("00 : 0[3b000] -> 1[5e000] via SHM/direct/direct", "SHM/direct"),
    ],
)
def test_the_transport_is_read_from_nccls_log(line, transport):
    found = describe_transport("nccl", 42e9, nccl_log(*[f"INFO Channel {line}"] * 2))
    assert (found.status, found.facts["transports"]) == ("ok", [transport])
    assert found.message == f"NCCL over {transport}, 42.00 GB/s of bus bandwidth"


def test_tcp_is_a_warning_unless_the_workers_share_a_gpu(monkeypatch):
    log = nccl_log("INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0")
    assert "RDMA" in describe_transport("nccl", 1e9, log).advice
    monkeypatch.setenv(env.SHARE_GPUS, "1")
    assert describe_transport("nccl", 1e9, log).status == "ok"


def test_a_sum_that_fails_is_told_in_nccls_words():
    found = describe_transport("nccl", "it hung", nccl_log("WARN Call to ibv_reg_mr failed"))
    assert found.status == "failed"
    assert found.message.endswith("it hung. NCCL says: Call to ibv_reg_mr failed")


@pytest.mark.parametrize(
    ("losses", "weights", "words"),
    [((1, 2.5), "a", "at step 2: loss 2.0"), ((1,), "a", "at step 2"), ((1, 2), "b", "in their final weights")],
)
def test_runs_that_differ(tmp_path, losses, weights, words):
    def run(name, losses, weights):
        (folder := tmp_path / name).mkdir()
        same = {"epoch": 1, "lr": 1, "samples": 1, "data_digest": "d", "world_size": 1, "time": 0}
        lines = [StepRecord(step=step, loss=loss, **same).to_line() for step, loss in enumerate(losses, 1)]
        (folder / STEP_LOG).write_text("".join(lines))
        (folder / COMPLETED).write_text(Completion(step=len(lines), weights_sha256=weights).model_dump_json())
        return folder

    found = compare(run("resized", (1, 2), "a"), run("fixed", losses, weights))
    assert found.status == "failed"
    assert words in found.message
