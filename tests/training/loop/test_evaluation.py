import pytest
import torch

from steadystep import Loss, Run
from support.training import batches_of, mishap, plain_loop, script


def test_augmentation_depends_on_seed_epoch_and_sample_alone(new_lab):
    def draws(seed, batch, workers, **job):
        lab = new_lab()
        lab.run(
            script("Augmented", 20, run={"loader_workers": workers}),
            batch,
            3,
            duration={"epochs": 2},
            data={"seed": seed},
            **job,
        )
        rows = [tuple(row) for note in lab.notes("passes") for row in note["batch"]]
        return sorted(rows[:20]), sorted(rows[20:])

    first, second = draws(0, 10, 0)

    assert draws(0, 7, 2, resize="1:3,4:2") == (first, second)
    numbers = [number for row in [*first, *second, *draws(1, 10, 0)[0]] for number in row[1:]]
    assert len(set(numbers)) == 3 * 3 * 20


def test_evaluation_scores_each_sample_once_across_workers(lab):
    lab.run(script(evaluate_at=[4]), 8, 5, duration={"steps": 5}, replicas=3)

    scored = lab.notes("scored")
    assert sorted(index for note in scored for index in note["batch"]) == list(range(47))
    assert len({note["pid"] for note in scored}) == 3
    assert not any(note["training"] for note in scored)
    problem = plain_loop(script(), batches_of(50, 8, steps=4)).problem
    expected = problem.loss(problem.model, torch.arange(47)).item()
    assert [(note["loss"], note["even"]) for note in lab.notes("metrics")] == [(pytest.approx(expected), 23)] * 3


def test_evaluation_disturbs_nothing_and_is_the_same_at_any_size(new_lab):
    job = {"duration": {"steps": 6}, "reproducibility": "Bitwise"}
    quiet, alone, crowd = new_lab(), new_lab(), new_lab()
    expected = quiet.run(script("Noisy", 12), 12, 6, **job).weight_bytes

    assert alone.run(script("Noisy", 12, evaluate_at=[2, 3]), 12, 6, **job).weight_bytes == expected
    assert crowd.run(script("Noisy", 12, evaluate_at=[2, 3]), 12, 6, replicas=3, **job).weight_bytes == expected
    results = [{(note["step"], note["loss"]) for note in lab.notes("metrics")} for lab in (alone, crowd)]
    assert results[0] == results[1]


def test_evaluating_on_one_worker_only_is_an_error_and_not_a_hang(lab):
    run = lab.run(script(mishaps=[mishap("evaluate", 2, "body", 0)]), 8, duration={"steps": 5}, replicas=2, expect=2)

    assert "After step 2, worker 0 called evaluate on 47 samples, but worker 1 went on to the next step" in run.text


def test_two_results_of_one_name_are_refused():
    model = torch.nn.Linear(1, 1)
    run = Run(model, torch.optim.SGD(model.parameters()), [1.0], global_batch_size=1, steps=1)

    with pytest.raises(ValueError, match="two results named 'loss'"):
        run.evaluate([1.0], lambda *_: Loss(5.0, metrics={"loss": 1.0}))
