"""Runs whose output is on a real S3 server."""

import http.client
import http.server
import json
import os
import threading

import pytest
import torch
from safetensors.torch import load_file

from steadystep.store import list_checkpoints, locate
from store.s3_server import OPEN_BUCKET
from support.command_line import steadystep
from support.jobs import Finished, finish, job_file, run_command, start, wait_until
from support.training import FRAMEWORK_WORKER, Lab, assert_same_experiment, batches_of, mishap, plain_loop, script

BITWISE = {"reproducibility": "Bitwise", "checkpoint": {"everySteps": 4, "keep": 9}}
NOISY = script("Noisy", 48)


def steps(count):
    return {"duration": {"steps": count}}


@pytest.fixture
def lab(new_lab, s3):
    lab = new_lab()
    lab.output = s3.new_uri()
    return lab


@pytest.fixture
def synced(s3, tmp_path_factory):
    """What a client that is not ours finds there."""
    return lambda lab: Finished(s3.download(lab.output, tmp_path_factory.mktemp("synced")), 0, "")


def test_a_run_that_is_resized_paused_and_resumed_is_a_plain_loops(lab, synced, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    job = {**steps(20), "checkpoint": {"everySteps": 4, "keep": 2}}
    lab.run(script(), 12, resize="3:3,7:2,10:0", **job)
    assert max(list_checkpoints(locate(lab.output))) == 10
    text = lab.run(script(), 12, replicas=2, **job).text

    run = synced(lab)
    assert_same_experiment(run, plain_loop(script(), batches_of(50, 12, steps=20)))
    assert run.checkpoints == [16, 20]
    assert "resuming after step 10" in text
    assert "warning" not in text
    assert not list(tmp_path.glob("s3*"))


def test_a_run_is_copied_there_extended_branched_and_read_by_every_command(lab, new_lab, s3, synced, tmp_path):
    long = new_lab().run(NOISY, 12, 3, **steps(22), **BITWISE)
    s3.upload(new_lab().run(NOISY, 12, 3, **steps(12), **BITWISE).output, lab.output)
    lab.run(NOISY, 12, 3, replicas=2, **steps(22), **BITWISE)
    beside, local = new_lab(), new_lab()
    beside.output = f"{lab.output}-branch"
    beside.run(NOISY, 12, 3, startFrom={"path": "run", "step": 8}, **steps(22), **BITWISE)
    local.run(NOISY, 12, 3, startFrom={"path": lab.output, "step": 16}, **steps(22), **BITWISE)

    assert synced(lab).weight_bytes == synced(beside).weight_bytes == long.weight_bytes
    for other in (lab, beside, local):
        assert "match in all 22 steps" in steadystep("compare", other.output, long.output).out
    assert steadystep("samples", lab.output, "--step=5").out == steadystep("samples", long.output, "--step=5").out != ""
    assert steadystep("export", lab.output, "-o", tmp_path / "model.safetensors").code == 0
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), long.weights, rtol=0, atol=0)
    drawn = steadystep(
        "plot", lab.output, long.output, "-o", tmp_path / "a.png", "--tensorboard", tmp_path / "tb", "-f"
    )
    assert (drawn.code, len(list(tmp_path.glob("tb/**/events.*")))) == (0, 2)


@pytest.mark.parametrize("with_agent", [True, False], ids=["in a job", "under plain python"])
def test_a_break_completes_the_run(lab, synced, with_agent):
    breaking = script(mishaps=[mishap("break", 5, "body", 0)])
    if with_agent:
        lab.run(breaking, 12, **steps(9))
    else:
        lab.run_without_agent(breaking, global_batch_size=12, steps=9)

    assert_same_experiment(run := synced(lab), plain_loop(script(), batches_of(50, 12, steps=5)))
    assert json.loads((run.output / "completed.json").read_text())["step"] == 5
    assert list(list_checkpoints(locate(lab.output))) == [5]


def test_a_relaunched_framework_goes_on_from_the_store(tmp_path, python_with_frameworks, s3, synced):
    lab = Lab(tmp_path, python_with_frameworks, FRAMEWORK_WORKER)
    lab.output = s3.new_uri()
    lab.run(script(framework="accelerate"), 12, resize="3:2,6:1", resizeStrategy="Relaunch", **steps(9))
    assert_same_experiment(synced(lab), plain_loop(script(), batches_of(50, 12, steps=9)), tolerance=1e-6)


def test_what_a_script_saves_by_itself_reaches_the_store(lab, python, synced):
    own = (
        "import os, pathlib, torch, steadystep\n"
        "model = torch.nn.Linear(1, 1)\n"
        "run = steadystep.Run(model, torch.optim.SGD(model.parameters(), 0.1), torch.ones(4, 1))\n"
        "list(run.train(lambda model, batch: model(batch).mean()))\n"
        "(folder := pathlib.Path(os.environ['STEADYSTEP_OUTPUT_DIR'], 'best ü')).mkdir()\n"
        "(folder / 'config.json').write_text('{}')\n"
    )
    (path := lab.folder / "own.py").write_text(own)
    job = job_file(lab.folder, [*python, str(path)], batch={"globalSize": 2}, **steps(2))
    finish(start([*python, *run_command(job, lab.output)]), lab.folder)
    assert (synced(lab).output / "best ü/config.json").read_text() == "{}"


@pytest.mark.usefixtures("short_timeouts")
def test_training_goes_on_while_the_store_is_away_and_the_log_is_whole_though_its_writer_dies(lab, s3, synced):
    def main_at(step):
        return wait_until(lambda: [note for note in lab.notes("steps") if note["is_main"] and note["step"] == step])[0]

    gates = [mishap("wait for the test", 3, "body", 0), mishap("hang", 700, "body", 0)]
    job = {**steps(710), "checkpoint": {"everySteps": 200}, "replicas": 2, "backoffLimit": 1}
    process = lab.start(script(mishaps=gates), 12, **job)
    main_at(3)
    with s3.stopped():
        lab.go_on()
        os.kill(main_at(700)["pid"], 9)
    text = finish(process, lab.folder).text

    assert_same_experiment(synced(lab), plain_loop(script(), batches_of(50, 12, steps=710)))
    assert "The step log cannot be written" in text
    assert "resuming" not in text


def test_a_second_run_is_refused(lab, new_lab):
    first = lab.start(script(mishaps=[mishap("wait for the test", 2, "body", 0)]), 12, **steps(4))
    wait_until(lambda: lab.notes("steps"))
    (second := new_lab()).output = lab.output
    assert "Another run is writing" in second.run(script(), 12, expect=2, **steps(4)).text
    lab.go_on()
    assert "Succeeded after 4 steps" in finish(first, lab.folder).text


@pytest.fixture
def older_store(s3, monkeypatch, request):
    """The server, behind a proxy that drops a write's conditions or else refuses them."""

    class Proxy(http.server.BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if request.param == "refuses" and ("If-Match" in self.headers or "If-None-Match" in self.headers):
                return self.send_error(501)
            connection = http.client.HTTPConnection("127.0.0.1", s3.port)
            connection.request(self.command, self.path, body)
            answer = connection.getresponse()
            self.send_response_only(answer.status)
            for header in answer.getheaders():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(answer.read())
            return connection.close()

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        yield f"s3://{OPEN_BUCKET}/{request.param}"
        server.shutdown()


@pytest.mark.parametrize("older_store", ["ignores", "refuses"], indirect=True)
def test_a_store_without_conditional_writes_is_refused_at_the_start(lab, older_store):
    lab.output = older_store
    assert "lacks conditional writes" in lab.run(script(), 12, expect=2, **steps(2)).text
    assert "lacks conditional writes" in lab.run_without_agent(script(), expect=1, global_batch_size=2, steps=2).text
    assert not lab.notes("steps")


def test_wrong_keys_are_named_by_every_command(lab, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "refuses these credentials" in lab.run(script(), 12, expect=2, **steps(2)).text
    for command in (
        ("compare", lab.output),
        ("samples", "--step=1"),
        ("export", "-o", tmp_path / "a"),
        ("plot", "-o", tmp_path / "a.png"),
    ):
        outcome = steadystep(*command, lab.output)
        assert (outcome.code, "refuses these credentials" in outcome.err) == (2, True), outcome
