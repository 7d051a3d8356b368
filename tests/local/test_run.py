import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys

import psutil
import pytest

from steadystep.contract.env import TIMEOUTS
from support.command_line import steadystep
from support.jobs import ON_CPU, finish, job_file, read_log, run_command, start, wait_until
from support.training import assert_same_experiment, batches_of, mishap, plain_loop, script

SMALL = {"batch": {"globalSize": 8}, "duration": {"steps": 20}}
ENDLESS = {"duration": {"steps": 10**9}, "replicas": 2}


def run(tmp_path, command, resize=None, expect=2, env=None, **spec):
    job = job_file(tmp_path, command, env, **SMALL | spec)
    finished = finish(start(run_command(job, tmp_path / "output", resize)), tmp_path / "output", expect)
    assert "Traceback" not in finished.text
    return finished.text


@pytest.mark.parametrize(
    ("resize", "words"),
    [
        ("5", "STEP:REPLICAS"),
        ("5:-2", "STEP:REPLICAS"),
        ("0:2", "count from 1"),
        ("5:2,5:3", "later than"),
        ("21:2", "only 20 steps"),
        ("5:1", "minReplicas"),
        ("5:0,9:2", "follows a pause"),
        ("5:900", "more than a local run"),
    ],
)
@pytest.mark.unit
def test_a_wrong_resize_is_refused_before_anything_is_made(tmp_path, resize, words):
    job = job_file(tmp_path, ["true"], replicas=2, minReplicas=2, **SMALL)
    outcome = steadystep("run", job, "--output", tmp_path / "output", "--resize", resize)

    assert outcome.code == 2
    assert "--resize" in outcome.err
    assert words in outcome.err
    assert not (tmp_path / "output").exists()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["torchrun", "train.py"], "is a launcher"),
        (["no-such-program"], "'no-such-program' cannot be started"),
        (["true"], "without iterating over steadystep.Run.train"),
    ],
)
def test_a_command_that_cannot_train_fails_at_once(tmp_path, command, words):
    text = run(tmp_path, command, backoffLimit=6)

    assert words in text
    assert "retry" not in text


def test_the_agent_refuses_a_command_that_only_the_machines_variables_make_too_long(tmp_path, monkeypatch):
    monkeypatch.setenv("LONG", "x" * 100_000)
    assert "an argument would be longer than 128 KiB" in run(tmp_path, ["echo", "$(LONG)" * 10_000])


def test_a_resize_beyond_a_run_of_epochs_gets_a_warning(tmp_path, python):
    command = [*python, "-m", "steadystep.workloads.gpt", "--width=8", "--layers=1"]
    text = run(tmp_path, command, "900:2", expect=0, batch={"globalSize": 4096}, duration={"epochs": 1})
    assert re.search(r"warning: --resize: the run ended at step \d, so none was made after 900\n", text)


def test_an_output_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "output").write_text("mine")

    assert "--output" in run(tmp_path, ["true"])
    assert (tmp_path / "output").read_text() == "mine"


def test_each_process_gets_its_env_and_its_arguments_as_text(tmp_path, monkeypatch):
    monkeypatch.setenv(TIMEOUTS, '{"slowJoiner": 7}')
    program = "import json, os, sys; json.dump([sys.argv[2:], dict(os.environ)], open(sys.argv[1], 'w'))"
    words = ["$(STEADYSTEP_NODE_BATCH_SIZE)", "$$(RANK)", "$(MINE)", "$(UNKNOWN); echo `id` $HOME"]
    command = [sys.executable, "-c", program, f"{tmp_path}/rank-$(RANK)", *words]
    run(tmp_path, command, env={"STEADYSTEP_TOTAL_STEPS": "dropped", "MINE": "of $(STEADYSTEP_TOTAL_STEPS)"})

    arguments, env = json.loads((tmp_path / "rank-0").read_text())
    assert arguments == ["8", "$(RANK)", "of 20", "$(UNKNOWN); echo `id` $HOME"]
    assert (env["LOCAL_RANK"], env["WORLD_SIZE"], env["STEADYSTEP_OUTPUT_DIR"]) == ("0", "1", str(tmp_path / "output"))
    assert env[TIMEOUTS] == '{"slowJoiner": 7}'
    assert not any("TOKEN" in name for name in env if name.startswith("STEADYSTEP"))


def test_ctrl_c_checkpoints_and_a_second_run_is_kept_out_meanwhile(lab):
    process = lab.start(script(), 8, **ENDLESS)
    wait_until(lambda: read_log(lab.output))
    assert "another run is using" in lab.run(script(), 8, expect=2, **ENDLESS).text

    process.send_signal(signal.SIGINT)
    stopped = finish(process, lab.output, 130)

    assert stopped.checkpoints == [len(stopped.log)]
    assert f"a checkpoint of step {len(stopped.log)}" in stopped.text


@pytest.mark.parametrize(
    ("number", "saved"), [(signal.SIGINT, False), (signal.SIGTERM, True), (signal.SIGHUP, True)], ids=str
)
def test_only_ctrl_c_cuts_a_stop_short(lab, number, saved):
    process = lab.start(script(mishaps=[mishap("wait for the test", 3, "body", 0)]), 8, **ENDLESS | {"replicas": 1})
    wait_until(lambda: len(lab.notes("steps")) == 3)
    process.send_signal(signal.SIGTERM)
    assert any(line.startswith("Stopping") for line in process.stdout)

    process.send_signal(number)
    if saved:
        lab.go_on()

    assert bool(finish(process, lab.output, 128 + signal.SIGTERM).checkpoints) == saved


def test_a_stop_before_the_first_step_does_not_deny_an_earlier_checkpoint(tmp_path):
    job = job_file(tmp_path, ["sh", "-c", "echo up; exec sleep 900"], **SMALL)
    process = start(run_command(job, tmp_path / "output"))
    assert "up\n" in process.stdout
    process.send_signal(signal.SIGINT)

    assert "Suspended, with no new checkpoint" in finish(process, tmp_path / "output", 130).text


def test_ctrl_c_checkpoints_though_it_has_ended_the_reader_of_the_output(tmp_path):
    program = """
import steadystep, torch
model = torch.nn.Linear(1, 1)
run = steadystep.Run(model, torch.optim.SGD(model.parameters()), torch.ones(8, 1), loader_workers=0)
for step in run.train(lambda model, batch: model(batch).mean()):
    print(step.number)
"""
    output = tmp_path / "output"
    job = job_file(tmp_path, [sys.executable, "-c", program], **SMALL | {"duration": ENDLESS["duration"]})
    process = start(run_command(job, output))
    assert "1\n" in process.stdout

    process.stdout.close()
    process.send_signal(signal.SIGINT)
    stopped = finish(process, output, 130)

    assert stopped.checkpoints == [len(stopped.log)]


def test_a_daemon_that_holds_the_scripts_output_does_not_hold_the_run(tmp_path):
    program = "import subprocess; print(subprocess.Popen(['sleep', '900'], start_new_session=True).pid, end=' stays')"
    text = run(tmp_path, [sys.executable, "-c", program])

    os.kill(int(re.search(r"(\d+) stays", text)[1]), signal.SIGKILL)


def test_no_worker_outlives_the_command(lab):
    process = lab.start(script(watch=True, run={"loader_workers": 1}), 8, **ENDLESS)
    wait_until(lambda: len(read_log(lab.output)) > 2)
    pids = {pid for note in lab.notes("steps") for pid in (note["pid"], *note["children"])}
    processes = [*map(psutil.Process, pids), *psutil.Process(process.pid).children(recursive=True)]

    process.kill()
    finish(process, lab.output, -signal.SIGKILL)

    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(pids) == 4
    assert wait_until(lambda: all(map(is_gone, processes)))


def test_the_same_flags_resume_past_their_own_pause(lab):
    job = {"duration": {"steps": 9}, "resize": "2:2,5:0"}
    assert "Suspended" in lab.run(script(), 8, **job).text

    assert_same_experiment(lab.run(script(), 8, **job), plain_loop(script(), batches_of(50, 8, steps=9)))


def test_a_terminal_gets_a_live_bar_and_a_pipe_gets_plain_lines(lab):
    piped = lab.run(script(), 8, duration={"steps": 20})
    assert "step 20/20" in piped.text
    assert "\x1b" not in piped.text

    screen, terminal = pty.openpty()
    command = run_command(lab.folder / "job.yaml", lab.folder / "second")
    with subprocess.Popen(
        command, stdout=terminal, stderr=terminal, env=os.environ | ON_CPU | {"TERM": "xterm"}
    ) as live:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError), os.fdopen(screen, "rb", buffering=0) as reader:  # EIO once it has ended
            while chunk := reader.read(4096):
                shown += chunk
    assert live.returncode == 0
    assert "━" in shown.decode()
    assert b"20/20" in shown
