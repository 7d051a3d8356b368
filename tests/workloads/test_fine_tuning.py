import json
import re

import pytest
import torch

from steadystep.workloads.gpt.corpus.finding import find_corpus
from steadystep.workloads.gpt.options import InputError, parse_options
from support.corpora import save
from support.jobs import finish, job_file, run_command, start
from support.needs import unavailable

MODEL = "distilbert/distilgpt2"
SENTENCE = "The steady heron counts nine lanterns beside the quarry."


def loss_on(folder_or_name, text):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(folder_or_name)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder_or_name)(tokens, labels=tokens).loss.item()


@pytest.fixture(scope="module")
def loss_before():
    try:
        return loss_on(MODEL, SENTENCE)
    except OSError as error:
        unavailable(f"{MODEL} cannot be downloaded: {error}")


def test_a_pretrained_model_learns_the_users_text_through_a_resize_and_loads_again(
    tmp_path, loss_before, python_with_frameworks
):
    data = tmp_path / "data.jsonl"
    data.write_text(f"{json.dumps({'text': SENTENCE})}\n" * 30)
    command = ["python", "-m", "steadystep.workloads.gpt", "--model", MODEL, "--context=12", f"--data={data}"]
    rate = {"schedule": "Constant", "peak": 3e-4}
    job = job_file(tmp_path, command, batch={"globalSize": 3}, duration={"steps": 5}, learningRate=rate)

    run = finish(start([*python_with_frameworks, *run_command(job, tmp_path / "output", "3:2")]), tmp_path / "output")

    assert run.column("worldSize") == [1, 1, 1, 2, 2]
    assert "steadystep: warning" not in run.text, "no dropout is left on"
    assert re.search(r"final: held-out loss \d", run.text)
    assert loss_on(run.output / "pretrained", SENTENCE) < loss_before / 2


@pytest.mark.usefixtures("loss_before")
def test_dropout_is_refused_where_it_would_do_nothing(tmp_path):
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    from steadystep.workloads.gpt.pretrained import fine_tune

    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(**shape)).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(tmp_path)
    corpus = find_corpus([str(save(tmp_path / "a.txt", [SENTENCE] * 30))], None)

    with pytest.raises(InputError, match="has no dropout layers"):
        fine_tune(parse_options([f"--model={tmp_path}", "--dropout=0.1", "--context=4"]), corpus)


def test_what_is_no_model_is_told_in_one_line(tmp_path):
    from steadystep.workloads.gpt.pretrained import fine_tune

    with pytest.raises(InputError, match=r"^--model .* cannot be loaded as a causal language model: [^\n]+$"):
        fine_tune(parse_options(["--model", str(tmp_path)]), find_corpus([], None))
    with pytest.raises(InputError, match="do not go with --model"):
        parse_options(["--model", MODEL, "--layers", "3"])
