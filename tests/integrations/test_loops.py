"""Each framework's loop against a plain torch loop. Under Recreate they start as under torchrun, from a warm python."""

import json
import re
import sys
from pathlib import Path
from statistics import mean

import pytest

from support.jobs import finish, job_file, run_command, start
from support.ports import free_port
from support.training import (
    FRAMEWORK_WORKER,
    Lab,
    assert_same_experiment,
    batches_of,
    cosine,
    mishap,
    plain_loop,
    script,
)

RECREATE = {"resizeStrategy": "Recreate"}
COSINE = {"schedule": "Cosine", "peak": 0.1}


@pytest.fixture
def python(python_with_frameworks):
    return python_with_frameworks


@pytest.fixture
def lab(tmp_path, python):
    return Lab(tmp_path, python, FRAMEWORK_WORKER)


@pytest.fixture
def stock(tmp_path, python):
    return Lab(tmp_path, python, str(Path(__file__).with_name("stock_scripts.py")))


@pytest.fixture
def outside_a_job(stock, python):
    def run(*variables, **settings):
        env = {"SCRIPT": json.dumps({**settings, "notes": str(stock.folder / "notes")})}
        command = [*python, str(Path(__file__).with_name("stock_scripts.py"))]
        processes = [start(command, cwd=stock.folder, env=env | own) for own in variables or [{}]]
        return [finish(process, stock.output) for process in processes][0]  # noqa: RUF015

    return run


def of_main(lab, kind, field):
    return [note[field] for note in lab.notes(kind) if note["rank"] == 0]


@pytest.mark.parametrize("framework", ["accelerate", "transformers", "lightning"])
def test_a_stop_and_a_resume_at_another_size_leave_the_plain_loops_weights(lab, framework):
    """An epoch ends on one sample, which leaves workers idle, and most passes have no target."""
    own_schedule = {"scheduler": "one_cycle"} if framework == "lightning" else {}
    problem = script("FewTargets", 31, framework=framework, **own_schedule)
    spec = {**RECREATE, "duration": {"epochs": 3}, "data": {"samples": 31}}
    spec |= {} if own_schedule else {"learningRate": COSINE}

    stopped = lab.run({**problem, "mishaps": [mishap("SIGTERM", 8, None, 1)]}, 6, 2, replicas=2, expect=1, **spec)
    assert stopped.checkpoints == [8]
    finished = lab.run(problem, 6, 1, replicas=3, **spec)

    reference = plain_loop(problem, batches_of(31, 6, epochs=3), None if own_schedule else cosine(0.1, 18))
    assert None in reference.losses
    assert_same_experiment(finished, reference)
    assert finished.column("worldSize") == [2] * 8 + [3] * 10
    assert of_main(lab, "steps", "step") == list(range(1, 19)), "the framework's own counter"
    assert "the plan has" not in finished.text + stopped.text
    if framework == "transformers":
        assert of_main(lab, "steps", "epoch") == pytest.approx([step / 6 for step in range(1, 19)])
        assert of_main(lab, "history", "losses") == [pytest.approx([loss or 0 for loss in reference.losses], rel=1e-5)]
    if framework == "lightning":
        assert of_main(lab, "validated", "step") == [6, 12, 18]
        assert of_main(lab, "validated", "epoch") == [0, 1, 2]

    again = lab.run(problem, 6, replicas=1, **spec)
    assert "nothing to train" in again.text
    assert again.log == finished.log


def test_parameters_that_autograd_gives_one_gradient_count_it_once(lab):
    problem = script("SharedGradient", 48, framework="accelerate")
    run = lab.run(problem, 12, 4, duration={"steps": 8}, **RECREATE)

    assert_same_experiment(run, plain_loop(problem, batches_of(48, 12, steps=8)))


def test_stock_accelerate_runs_the_schedule_twice_as_fast_on_two_processes_and_the_guard_says_so(lab):
    spec = {**RECREATE, "duration": {"steps": 100}, "learningRate": COSINE}
    run = lab.run(script(framework="accelerate", stock_schedule=100), 8, 2, replicas=2, **spec)

    assert [run.log[after]["lr"] for after in (25, 50, 99)] == pytest.approx([0.05, 0, 0.1], abs=1e-3)
    assert len(re.findall("Step 2 used a learning rate of .* the scheduler advances 2 times a step", run.text)) == 1


def test_the_guard_needs_no_learning_rate_in_the_job_to_see_it(lab):
    run = lab.run(script(framework="accelerate", stock_schedule=4), 8, replicas=2, duration={"steps": 4}, **RECREATE)
    assert "depends on the job's size: the scheduler advances 2 times a step, once for each process" in run.text


@pytest.mark.parametrize(
    "schedule",
    [{"scheduler": "cosine"}, {"stock_schedule": 400}],
    ids=["our path", "a prepared scheduler of the length in the env"],
)
def test_a_cosine_on_four_processes_with_accumulation_is_at_half_after_half_and_never_rises(lab, schedule):
    spec = {**RECREATE, "duration": {"steps": 100}, **({} if "scheduler" in schedule else {"learningRate": COSINE})}
    run = lab.run(script(framework="accelerate", **schedule), 8, 1, replicas=4, **spec)

    assert run.column("lr") == pytest.approx([cosine(0.1, 100)(done) for done in range(100)], abs=1e-12)
    assert run.log[50]["lr"] == pytest.approx(0.05)
    assert "steadystep: warning" not in run.text


def test_a_break_saves_and_succeeds(lab):
    problem = script(framework="accelerate", break_at=3)
    run = lab.run(problem, 8, 2, replicas=2, duration={"steps": 10}, **RECREATE)
    assert_same_experiment(run, plain_loop(problem, batches_of(50, 8, steps=3)))
    assert len(lab.notes("after")) == 2


@pytest.mark.parametrize("micro", [4, 2])
def test_a_break_before_a_steps_work_and_a_peek_at_a_prepared_loader_leave_whole_steps(outside_a_job, micro):
    run = outside_a_job(name="accelerate_loop", micro=micro)
    assert run.column("samples") == [4, 4, 4]
    assert "steadystep: warning" not in run.text


def test_accelerates_loss_scale_survives_a_resume_and_an_overflow_does_not_hold_the_schedule_up(stock):
    spec = {**RECREATE, "duration": {"steps": 8}, "learningRate": COSINE}
    stock.run({"name": "accelerate_with_a_loss_scale", "stop_in": 4}, 8, 2, replicas=2, expect=1, **spec)
    run = stock.run({"name": "accelerate_with_a_loss_scale"}, 8, 2, **spec)

    assert [note["scale"] for note in stock.notes("scales")] == [1024] + [512] * 4 + [1024] * 3
    assert [line.get("skipped") for line in run.log] == [None, "overflow"] + [None] * 6
    assert run.column("lr") == pytest.approx([cosine(0.1, 8)(done) for done in range(8)])


def test_a_classifier_stops_early_at_the_same_step_after_a_resume_at_an_epochs_end(stock):
    spec = {**RECREATE, "duration": {"steps": 40}}
    stock.run({"name": "classifier", "stop_in": 6}, 8, 2, expect=1, **spec)
    run = stock.run({"name": "classifier", "train_again": True}, 8, 2, replicas=2, **spec)

    assert [note["step"] for note in stock.notes("evaluated")] == [0, 3, 6, 9]
    biases = [note["bias"] for note in stock.notes("steps")]
    assert (run.weights["bias"].tolist(), stock.notes("best")[0]["bias"]) == (biases[8], biases[2])
    losses = run.column("loss")
    assert [note["loss"] for note in stock.notes("logged")] == pytest.approx([mean(losses[:4]), mean(losses[4:8])])
    assert stock.notes("best")[0]["loss"] == pytest.approx(mean(losses))
    assert "has already trained" in stock.notes("refusals")[0]["text"]
    assert "steadystep: warning" not in run.text


def test_lightning_schedules_validates_and_keeps_its_best_checkpoint_by_step_at_any_size(stock):
    spec = {**RECREATE, "duration": {"steps": 24}}
    stock.run({"name": "lightning_with_its_defaults", "stop_in": 7}, 4, 1, expect=1, **spec)
    run = stock.run({"name": "lightning_with_its_defaults"}, 4, 2, replicas=2, **spec)

    assert stock.notes("configured") == [{"epochs": 4, "steps": 24}] * 2
    assert [note["step"] for note in stock.notes("validated")] == [3, 6, 9, 12, 15]
    assert run.column("lr") == [0.1 / 2 ** (done // 2) for done in range(15)]
    assert stock.notes("best") == [{"path": str(run.output / "lightning/epoch=0-step=3.ckpt"), "batches": 12}]


def test_lightnings_average_of_the_weights_survives_a_resume_and_state_that_does_not_is_named(stock):
    spec = {**RECREATE, "duration": {"steps": 10}}
    stopped = stock.run({"name": "lightning_with_an_average", "stop_in": 7}, 4, expect=1, **spec)
    stock.run({"name": "lightning_with_an_average"}, 4, replicas=2, **spec)

    average, *later = (note["bias"] for note in stock.notes("biases"))
    for bias in later:
        average = 0.9 * average + 0.1 * bias
    assert (len(later), stock.notes("average")[0]["bias"]) == (9, pytest.approx(average, abs=1e-6))
    assert "does not call Watcher.on_load_checkpoint. Keep" in stopped.text


def test_outside_a_job_lightning_keeps_to_its_arguments_or_says_why_not(stock, outside_a_job):
    run = outside_a_job(name="lightning_outside_a_job", overflow_in=2)

    assert [line.get("skipped") for line in run.log] == [None, "overflow", None, None, None, None]
    causes = ["SubsetRandomSampler", "batch_size", "limit_train", "GradientAccumulationScheduler"]
    for note, cause in zip(stock.notes("refusals"), causes, strict=True):
        assert cause in note["text"]


def test_lightning_trains_on_the_processes_that_it_starts_itself(outside_a_job):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [{**meeting, "WORLD_SIZE": "2", "NODE_RANK": "0", "LOCAL_RANK": rank} for rank in "01"]  # and no RANK
    run = outside_a_job(*ranks, name="lightning_outside_a_job")
    assert (run.column("samples"), run.column("worldSize")) == ([8] * 3, [2] * 3)


def test_bitwise_is_refused(lab):
    spec = {**RECREATE, "duration": {"steps": 3}, "reproducibility": "Bitwise"}
    assert (
        "Bitwise needs the loop of steadystep.Run"
        in lab.run(script(framework="accelerate"), 8, 4, expect=1, **spec).text
    )


@pytest.mark.parametrize("framework", ["accelerate", "lightning"])
def test_a_replica_of_two_processes_that_nothing_launches_is_refused(stock, framework):
    name = {"accelerate": "accelerate_loop", "lightning": "lightning_with_its_defaults"}[framework]
    run = stock.run({"name": name, "micro": 2}, 4, gpusPerReplica=2, duration={"steps": 3}, expect=1, **RECREATE)
    assert "The job has 2 workers, but this script was launched as 1" in run.text


def test_resizing_in_place_is_refused_before_the_framework_can_fail(tmp_path):
    command = [sys.executable, "-c", "import steadystep.integrations.accelerate"]
    job = job_file(tmp_path, command, batch={"globalSize": 1}, duration={"steps": 1})
    assert "Set it to Relaunch" in finish(start(run_command(job, tmp_path)), tmp_path, expect=2).text


def test_a_break_completes_the_run_though_one_process_is_long_in_coming_to_it(lab, short_timeouts):
    late = script(framework="accelerate", break_at=3, seconds_before_the_break=short_timeouts.silence + 1)
    run = lab.run(late, 8, replicas=2, duration={"steps": 6}, resizeStrategy="Relaunch")

    assert_same_experiment(run, plain_loop(late, batches_of(50, 8, steps=3)))
    assert json.loads((run.output / "completed.json").read_text())["step"] == 3
