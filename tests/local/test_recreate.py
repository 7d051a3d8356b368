import signal
import sys

import pytest

from support.command_line import steadystep
from support.jobs import finish, job_file, run_command, start, wait_until

SPEC = {"resizeStrategy": "Recreate", "batch": {"globalSize": 20, "maxMicroSize": 4}, "duration": {"steps": 5}}


def test_each_replica_gets_an_exact_batch_and_torchruns_variables(tmp_path):
    line = "echo $PET_NODE_RANK of $PET_NNODES: $(STEADYSTEP_MICRO_BATCH_SIZE) x $STEADYSTEP_ACCUMULATION_STEPS"
    job = job_file(tmp_path, ["sh", "-c", line], replicas=2, **SPEC)
    assert {"0 of 2: 2 x 5", "1 of 2: 2 x 5"} < set(
        finish(start(run_command(job, tmp_path)), tmp_path).text.split("\n")
    )


def test_a_failure_restarts_all_and_spends_a_retry(tmp_path):
    job = job_file(
        tmp_path, ["sh", "-c", "test $RANK = 0 && exec sleep 600; exit 3"], replicas=2, backoffLimit=1, **SPEC
    )
    text = finish(start(run_command(job, tmp_path)), tmp_path, expect=1).text
    assert "retry 1 of 1" in text
    assert "Failed: a replica exited with code 3" in text


def test_it_backs_off_before_a_retry_and_a_stop_ends_the_wait(tmp_path):
    note = f"import time; print(time.monotonic(), file=open({str(tmp_path / 'starts')!r}, 'a'), flush=True); 1 / 0"
    process = start(
        run_command(job_file(tmp_path, [sys.executable, "-S", "-c", note], backoffLimit=99, **SPEC), tmp_path)
    )
    assert "A replica failed; retry 2 of 99\n" in process.stdout
    process.send_signal(signal.SIGTERM)
    finish(process, tmp_path, expect=128 + signal.SIGTERM)
    first, second, *_ = map(float, (tmp_path / "starts").read_text().split())
    assert second - first >= 1


def test_what_a_failed_replica_leaves_running_is_ended(tmp_path):
    job = job_file(tmp_path, ["sh", "-c", "sleep 600 & exit 3"], **SPEC)
    assert "exited with code 3" in finish(start(run_command(job, tmp_path)), tmp_path, expect=1).text  # the pipe ends


def test_a_stop_is_passed_on(tmp_path):
    waiting = f"import pathlib, signal; pathlib.Path({str(tmp_path / 'up')!r}).touch(); signal.pause()"
    process = start(run_command(job_file(tmp_path, [sys.executable, "-c", waiting], **SPEC), tmp_path))
    wait_until((tmp_path / "up").exists)
    process.send_signal(signal.SIGTERM)
    assert "retry" not in finish(process, tmp_path, expect=128 + signal.SIGTERM).text


@pytest.mark.unit
def test_an_inexact_size_and_a_resize_at_a_step_are_refused(tmp_path):
    inexact = steadystep("run", job_file(tmp_path, ["true"], replicas=3, **SPEC), "--output", tmp_path)
    resized = steadystep("run", job_file(tmp_path, ["true"], **SPEC), "--output", tmp_path, "--resize", "2:2")
    assert (inexact.code, resized.code) == (2, 2)
    assert "20 cannot be shared equally by 3 workers; it can be with 2 or 4 replicas" in inexact.err
    assert "--resize: under Recreate" in resized.err
