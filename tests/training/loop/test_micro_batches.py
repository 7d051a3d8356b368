from collections import Counter

from support.training import assert_same_experiment, batches_of, plain_loop, script

SLOW_ONE = {"seconds_a_sample": 0.004, "on_rank": {"1": {"seconds_a_sample": 0.016}}}


def samples_by_rank(lab):
    return Counter(note["rank"] for note in lab.notes("passes") for _ in note["batch"])


def test_a_slow_worker_gets_fewer_samples_and_the_experiment_holds(lab):
    run = lab.run(script(samples=100, **SLOW_ONE), 30, 4, duration={"steps": 30}, replicas=3)

    assert_same_experiment(run, plain_loop(script(samples=100), batches_of(100, 30, steps=30)))
    seen = samples_by_rank(lab)
    assert seen[1] < 0.8 * min(seen[0], seen[2])


def test_balancing_keeps_the_bits(new_lab):
    job, lab = {"duration": {"steps": 30}, "reproducibility": "Bitwise"}, new_lab()
    balanced = lab.run(script("Noisy", 90, **SLOW_ONE), 30, 3, replicas=3, **job)

    assert samples_by_rank(lab)[1] < 9 * 30
    assert balanced.weight_bytes == new_lab().run(script("Noisy", 90), 30, 3, **job).weight_bytes


def test_each_device_keeps_to_its_own_limit(lab):
    mixed = script(samples=48, on_rank={"1": {"device_limit": 2}, "2": {"device_limit": 8}})
    run = lab.run(mixed, 24, 4, duration={"steps": 4}, replicas=3)

    assert_same_experiment(run, plain_loop(mixed, batches_of(48, 24, steps=4)))
    assert {(note["rank"], len(note["batch"])) for note in lab.notes("passes")} == {(0, 4), (1, 2), (2, 8)}
