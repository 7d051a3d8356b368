"""The workers' output in the output folder, as `steadystep logs DIR` reads it."""

import resource
import sys

import pytest

from steadystep.agent.kept_logs import PART_BYTES, PARTS_OF_A_JOB, PARTS_OF_A_WORKER, WorkerLog
from steadystep.agent.summary import as_termination_message
from steadystep.contract.messages import MAX_OUTPUT, MAX_TEXT, Exit, Report
from steadystep.contract.output import LOG_HEADER, LogName
from support.command_line import steadystep
from support.jobs import finish, job_file, run_command, start, wait_until

SMALL = {"batch": {"globalSize": 8}, "duration": {"steps": 20}}
LONG_AGO = "20000101T000000.000000Z"


def started(tmp_path, program, output=None, **spec):
    job = job_file(tmp_path, [sys.executable, "-c", f"import os, sys, time\n{program}"], **SMALL | spec)
    return start(run_command(job, output or tmp_path / "output"), cwd=tmp_path)


def run(tmp_path, program, output=None, **spec):
    return finish(started(tmp_path, program, output, **spec), tmp_path / "output", expect=1).text


def test_both_streams_of_every_try_are_kept_and_stay_text(tmp_path):
    program = r"print('out \x1b[2J'); print('10%\r100%', file=sys.stderr); print('no end', end=''); sys.exit(3)"
    run(tmp_path, program, backoffLimit=1)
    logs = steadystep("logs", tmp_path / "output")

    assert (logs.code, logs.err) == (0, "")
    texts = ("100%", "no end", r"out \x1b[2J")
    assert sorted(logs.out.splitlines()) == [f"[replica-{number}] {text}" for number in (0, 1) for text in texts]
    assert [line[:11] for line in logs.out.splitlines()] == ["[replica-0]"] * 3 + ["[replica-1]"] * 3


def test_a_failure_that_is_explained_only_on_standard_output_says_so(tmp_path):
    assert "exited with code 3.\nno data" in run(tmp_path, "print('no data'); sys.exit(3)")


def test_each_worker_has_a_log_that_is_written_while_it_runs(tmp_path):
    program = "print('rank', os.environ['LOCAL_RANK'])\nwhile not os.path.exists('end'): time.sleep(0.02)\nsys.exit(3)"
    process = started(tmp_path, program, gpusPerReplica=2)
    try:
        wait_until(lambda: steadystep("logs", tmp_path / "output").out.count("[replica-0] rank") == 2)
    finally:
        (tmp_path / "end").touch()
        finish(process, tmp_path / "output", expect=1)
    assert sorted(LogName.parse(path.name).local_rank for path in (tmp_path / "output/logs").iterdir()) == [0, 1]


def test_a_chatty_script_keeps_its_newest_lines_within_the_limits(tmp_path):
    (folder := tmp_path / "output/logs").mkdir(parents=True)
    (folder / "mine.txt").touch()
    for number in range(PARTS_OF_A_JOB):
        (folder / str(LogName(LONG_AGO, f"old-{number:04d}", 0, 1))).write_bytes(LOG_HEADER)
    shown = run(tmp_path, "for number in range(60_000): print(number, 'x' * 100)\nsys.exit(3)")
    logs = steadystep("logs", tmp_path / "output")

    assert all(f"\n{number} x" in shown for number in (0, 30_000, 59_999))
    sizes = [path.stat().st_size for path in folder.glob("*_replica-0_*")]
    assert (len(sizes), len(list(folder.glob("*.log")))) == (PARTS_OF_A_WORKER, PARTS_OF_A_JOB)
    assert max(sizes) <= PART_BYTES
    assert (folder / "mine.txt").exists()
    assert not list(folder.glob("*_old-0000_*"))
    numbers = [int(line.split()[1]) for line in logs.out.splitlines()]
    assert numbers == list(range(numbers[0], 60_000))
    assert logs.err == "warning: the earlier output of replica-0 is no longer kept\n"


def test_a_line_with_no_end_is_kept_in_pieces(tmp_path):
    run(tmp_path, "print('x' * 600_000, end=''); sys.exit(3)")
    assert steadystep("logs", tmp_path / "output").out.count("x") == 600_000


def test_storage_that_hangs_holds_up_neither_the_script_nor_its_end(tmp_path):
    """A pipe that nobody reads takes the log's place, so the agent's next write never returns."""
    program = """
import glob
print('first')
while not (logs := glob.glob('output/logs/*')): time.sleep(0.02)
os.mkfifo('hung'); os.replace('hung', logs[0])
print('x' * 200_000)
pipe = os.open(logs[0], os.O_RDONLY)  # returns once the agent has come to write
for number in range(100_000): print(number, 'x' * 100)
sys.exit(3)
"""
    assert "\n99999 x" in run(tmp_path, program)


def test_storage_that_refuses_is_told_of_once(tmp_path):
    (tmp_path / "output").mkdir()
    (tmp_path / "output/logs").touch()
    shown = run(tmp_path, "print('goes on'); sys.exit(3)")
    assert (shown.count("logs cannot be kept"), "\ngoes on\n" in shown) == (1, True)


@pytest.mark.unit
def test_a_write_that_was_cut_short_is_finished_once_there_is_room(tmp_path):
    log, limits = WorkerLog("pod", 0), resource.getrlimit(resource.RLIMIT_FSIZE)
    log.add(b"one\ntwo\n")
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(LOG_HEADER) + 40, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            log.write(tmp_path / "logs")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert steadystep("logs", tmp_path).out == "[pod] one\n"
    log.write(tmp_path / "logs")
    assert steadystep("logs", tmp_path).out == "[pod] one\n[pod] two\n"


@pytest.mark.unit
def test_a_folder_without_readable_logs_says_so(tmp_path):
    assert "is not an output folder that has logs" in steadystep("logs", tmp_path).err
    assert "--follow" in steadystep("logs", tmp_path, "-f").err
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / str(LogName(LONG_AGO, "a", 0, 1))).write_bytes(b"# steadystep log, version 2\n")
    (tmp_path / "logs" / str(LogName(LONG_AGO, "b", 0, 1))).write_bytes(LOG_HEADER + b"2030-13-40T00:00:00Z odd\n")
    logs = steadystep("logs", tmp_path)
    assert (logs.out, "of a later release" in logs.err) == ("[b] odd\n", True)


@pytest.mark.unit
def test_the_termination_message_has_room_for_the_end_of_both_texts():
    ending = Exit(code=1, message="語" * (MAX_TEXT - 1) + "!", output="語" * (MAX_OUTPUT - 1) + "?")
    text = as_termination_message(Report(exit=ending))
    kept = Report.model_validate_json(text).exit
    assert (len(text) < 4096, kept.message[-1], kept.output[-1]) == (True, "!", "?")


def test_a_bucket_keeps_them_too(tmp_path, s3):
    uri = s3.new_uri()
    run(tmp_path, "print('in a bucket'); sys.exit(3)", uri, backoffLimit=1)
    assert steadystep("logs", uri).out == "[replica-0] in a bucket\n[replica-1] in a bucket\n"
