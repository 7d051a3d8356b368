"""`steadystep retry`, for someone who has the edit role in one namespace."""

from support.command_line import steadystep
from support.documents import template
from support.operator_rig import ON_CLAIM
from support.scripted_agent import progress


def test_a_failed_job_goes_on_with_its_mended_template(scene, editor):
    scene.add_node("a", gpus=1)
    scene.add_claim()
    scene.apply(checkpoint=ON_CLAIM, template=template())
    (agent,) = scene.train(1)
    early = steadystep("retry", "lm")
    assert (early.code, early.err) == (2, "error: lm has not failed: its phase is Running\n")

    agent.say(progress=progress(40), last_checkpoint=30)
    scene.fail(agent)
    scene.edit(template=template(image="mended"))
    outcome = steadystep("retry", "tj/lm")
    assert (outcome.code, outcome.err) == (0, "")
    assert "as attempt 2" in outcome.out
    assert "of step 30" in outcome.out
    (agent,) = scene.train_anew(1)
    assert scene.pods(1)[0]["spec"]["containers"][0]["image"] == "mended"

    scene.succeed(agent)
    assert "Succeeded; to train on, raise its spec.duration" in steadystep("retry", "lm").err


def test_asking_twice_is_one_retry_and_without_a_claim_it_starts_over(scene, editor):
    scene.add_node("a", gpus=1)
    scene.apply()
    scene.fail(*scene.train(1))
    scene.operator.kill()
    for outcome in (steadystep("retry", "lm"), steadystep("retry", "lm")):
        assert "as attempt 2. It has no claim" in outcome.out
        assert "starts from step 1" in outcome.out
    assert "What to do   Mend" not in steadystep("status", "lm").out
    scene.operator.start()
    scene.fail(*scene.train_anew(1))
    assert "as attempt 3" in steadystep("retry", "lm").out


def test_a_spec_that_cannot_be_run_is_not_retried(scene, editor):
    scene.apply(learningRate={"schedule": "WarmupStableDecay", "peak": 1, "warmupFraction": 0.9, "decaySteps": 50})
    scene.status(phase="Failed", reason="InvalidSpec")
    outcome = steadystep("retry", "lm")
    assert outcome.code == 2
    assert "cannot be retried, only created again: spec.learningRate.decaySteps" in outcome.err


def test_the_view_role_is_not_enough(scene, viewer):
    scene.add_node("a", gpus=1)
    scene.apply()
    scene.fail(*scene.train(1))
    outcome = steadystep("retry", "lm")
    assert (outcome.code, outcome.out) == (2, "")
    assert "forbidden" in outcome.err
