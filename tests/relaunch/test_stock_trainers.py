"""A script that has kept a framework's own trainer."""

import pytest

from support.jobs import finish, job_file, run_command, start

MODEL = """
class Model(torch.nn.Linear):
    def forward(self, point):
        print("a forward pass")
        return {"loss": super().forward(point).sum()}

def train_with(trainer):
    arguments = transformers.TrainingArguments("trainer", use_cpu=True, save_strategy="no", max_steps=1)
    trainer(Model(1, 1), arguments, train_dataset=[{"point": torch.ones(1)}] * 2).train()
"""


@pytest.fixture
def run(tmp_path, python_with_frameworks):
    def run(script, expect=2, python=python_with_frameworks):
        (tmp_path / "train.py").write_text(script)
        spec = {"batch": {"globalSize": 2}, "duration": {"steps": 1}, "resizeStrategy": "Relaunch"}
        command = run_command(job_file(tmp_path, [*python, "train.py"], **spec), tmp_path / "output")
        return finish(start([*python, *command], cwd=tmp_path), tmp_path / "output", expect)

    return run


def test_it_is_told_before_its_first_step_even_if_nothing_was_preloaded(run, python):
    script = f"import os\nos.environ['A'] = '1'\nimport torch, transformers\n{MODEL}\ntrain_with(transformers.Trainer)"
    text = run(script, python=python).text

    assert "`from steadystep.integrations.transformers import Trainer`" in text.partition("Failed:")[2]
    assert "a forward pass" not in text


@pytest.mark.parametrize(
    ("package", "name", "method", "words"),
    [
        ("trl", "SFTTrainer", "train", "`from steadystep.integrations.trl import SFTTrainer`"),
        ("trl", "RewardTrainer", "train", "trl.RewardTrainer does not train through Steadystep. It has no integration"),
        ("lightning", "Trainer", "fit", "`from steadystep.integrations.lightning import Trainer`"),
    ],
)
def test_a_subclass_is_told_of_the_import_that_it_derives_from(run, package, name, method, words):
    script = f"import {package}\nclass Mine({package}.{name}):\n    def __init__(self): pass\nMine().{method}()"
    assert words in run(script).text


def test_one_that_only_comes_before_or_after_the_jobs_own_training_goes_on(run):
    imports = "import torch, transformers\nfrom steadystep.integrations.transformers import Trainer\n"
    finished = run(
        f"{imports}{MODEL}\nfor one in transformers.Trainer, Trainer, transformers.Trainer: train_with(one)", 0
    )

    assert len(finished.log) == 1
    assert finished.text.count("does not train through Steadystep") == 1
