import contextlib
import json
import socket

import psutil

from steadystep.contract.messages import MAX_MESSAGE_BYTES
from support.jobs import finish, read_log, wait_until
from support.training import assert_same_experiment, batches_of, mishap, plain_loop, script


def line(**message):
    return json.dumps(message).encode() + b"\n"


def answer_to(port, data):
    """All that the agent says before it hangs up."""
    heard = b""
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection, contextlib.suppress(ConnectionError):
        connection.sendall(data)
        while chunk := connection.recv(65536):
            heard += chunk
    return heard


def test_bad_messages_are_refused_while_the_job_trains_on(lab):
    process = lab.start(
        script(mishaps=[mishap("wait for the test", 5, "body", 0)]), 8, duration={"steps": 20}, replicas=2
    )
    wait_until(lambda: len(read_log(lab.output)) == 5)
    agent, other = psutil.Process(process.pid).children()
    token, others_token = (each.environ()["STEADYSTEP_INTERNAL_TOKEN"] for each in (agent, other))
    listening = [connection.laddr for connection in agent.net_connections() if connection.status == "LISTEN"]
    expulsion = line(kind="generation", number=99, seats=[], cause="scale", revoked=98)

    assert [address.ip for address in listening] == ["127.0.0.1"] * 2
    for address in listening:
        for data in (
            expulsion,
            line(kind="hello", token="") + expulsion,
            line(kind="hello", token=others_token) + expulsion,
            line(kind="hello", token="é\ud800") + expulsion,
            b"GET / HTTP/1.1\r\n\r\n",
            b"\x80\x04\xff\n",
            b"[" * 100_000 + b"\n",
            b"x" * (2 * MAX_MESSAGE_BYTES),
        ):
            assert answer_to(address.port, data) == b""
        # Even the token's holder is heard only as far as it makes sense.
        for data in (line(kind="generation", number=-1), b"x" * (2 * MAX_MESSAGE_BYTES) + b"\n"):
            answer_to(address.port, line(kind="hello", token=token) + data + expulsion)
    lab.go_on()
    run = finish(process, lab.output)

    assert_same_experiment(run, plain_loop(script(), batches_of(50, 8, steps=20)))
    assert run.column("worldSize") == [2] * 20
    assert len(lab.notes("started")) == 2
    assert "Traceback" not in run.text
