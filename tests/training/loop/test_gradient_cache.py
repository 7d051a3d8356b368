import pytest
import torch

from steadystep.training.base.errors import Refusal
from steadystep.training.comm.group import Group
from steadystep.training.loop.encodings import Encoding, WholeStep
from support.recipes import assert_same, plain_loop


@pytest.mark.parametrize(
    ("recipe", "micro", "mode"),
    [
        ("Contrastive", 3, "Rounding"),
        ("Contrastive", 5, "Bitwise"),  # one of three workers has no micro-batch
        ("ContrastiveWithoutBuffers", None, "Rounding"),
        ("ContrastiveInLittleMemory", None, "Rounding"),
    ],
)
def test_the_gradient_is_that_of_one_worker_with_the_whole_batch(recipe_lab, recipe, micro, mode):
    run = recipe_lab.train_roughly(recipe, micro, reproducibility=mode)

    assert_same(run, plain_loop(recipe.removesuffix("InLittleMemory")))
    assert "in two halves" not in run.text
    assert ("Out of memory" in run.text) == recipe.endswith("InLittleMemory")


def test_bitwise_holds_with_dropout(new_recipe_lab):
    fixed = new_recipe_lab().train("ContrastiveWithDropout", 3, reproducibility="Bitwise")
    rough = new_recipe_lab().train_roughly("ContrastiveWithDropout", 3, reproducibility="Bitwise")

    assert rough.weight_bytes == fixed.weight_bytes
    assert [rough.column(key) for key in ("loss", "gradNorm")] == [fixed.column(key) for key in ("loss", "gradNorm")]


def test_an_encode_that_does_not_repeat_itself_is_refused(recipe_lab):
    assert "encode gave two results" in recipe_lab.train("ContrastiveWithOwnGenerator", 3, expect=2).text


def test_an_adaptive_batch_is_refused(recipe_lab):
    assert "spec.batch.adaptive" in recipe_lab.train("Contrastive", adaptive={"maxGlobalSize": 40}, expect=2).text


@pytest.mark.unit
@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (torch.ones(()), None, "a single number"),
        ("text", None, "a str"),
        (torch.ones(4), None, "one row for each"),
        (torch.ones(2, 3), torch.ones(2, 4), "pool"),
    ],
)
def test_what_cannot_be_joined_is_named(first, second, words):
    with pytest.raises(Refusal, match=words):
        WholeStep.gather([Encoding.of(one, 2) for one in (first, second)], Group.alone(CPU), CPU)


CPU = torch.device("cpu")
