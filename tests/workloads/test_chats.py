import json
import re
from array import array

import pytest
import torch

from steadystep.contract.order import EpochOrder
from steadystep.workloads.gpt.corpus.chats import find_chats, split_chats
from steadystep.workloads.gpt.options import InputError, parse_options
from steadystep.workloads.gpt.origin import Origin
from support.jobs import finish, job_file, run_command, start
from support.needs import unavailable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT = ["-m", "steadystep.workloads.gpt"]
# The bundled trainer, of which one joiner is killed in the middle of a step.
KILLED = """
import os, pathlib, runpy, sys
from steadystep.workloads.gpt.objectives import AnswersOnly

def loss(*arguments, original=AnswersOnly.loss):
    output = pathlib.Path(os.environ["STEADYSTEP_OUTPUT_DIR"])
    log = output / "steps.jsonl"
    if log.exists() and log.read_text().count("\\n") >= 4 and os.getpid() != int((output.parent / "first").read_text()):
        try:
            (output.parent / "killed").touch(exist_ok=False)
            os.kill(os.getpid(), 9)
        except FileExistsError:
            pass
    return original(*arguments)

first = pathlib.Path(os.environ["STEADYSTEP_OUTPUT_DIR"]).parent / "first"
first.exists() or first.write_text(str(os.getpid()))
AnswersOnly.loss = loss
runpy.run_module("steadystep.workloads.gpt", run_name="__main__")
"""


def chat(*contents):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]


def save(path, chats):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    return path


@pytest.fixture
def tokenizer():
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(MODEL)
    except OSError as error:
        unavailable(f"{MODEL} cannot be downloaded: {error}")


def read(path, tokenizer, context=1024):
    """Of each sample, its text and that of its targets; and the warnings."""
    split = split_chats(find_chats([str(path)], None), tokenizer, context)
    samples = [array("i", data) for data in [*split.training, *split.held_out]]
    texts = [
        (tokenizer.decode([max(t, ~t) for t in one]), tokenizer.decode([t for t in one if t >= 0])) for one in samples
    ]
    return texts, split.report.warnings


def test_a_resized_lora_job_with_a_kill_equals_a_plain_loop_and_loads_again(
    tmp_path, tokenizer, python_with_frameworks
):
    import peft
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(1)
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape)).save_pretrained(base := tmp_path / "base")
    tokenizer.save_pretrained(base)
    chats = [chat(f"Count to {n}.", " ".join(map(str, range(n % 7 + 1)))) for n in range(42)]
    (script := tmp_path / "killed.py").write_text(KILLED)
    command = ["python", str(script), f"--model={base}", "--lora=2", f"--data={save(tmp_path / 'a.jsonl', chats)}"]
    batch, rate = {"globalSize": 5, "maxMicroSize": 2}, {"schedule": "Constant", "peak": 0.01}
    job = job_file(tmp_path, command, batch=batch, duration={"steps": 8}, learningRate=rate, backoffLimit=1)

    run = finish(start([*python_with_frameworks, *run_command(job, tmp_path / "out", "2:3,6:2")]), tmp_path / "out")

    assert (tmp_path / "killed").exists()
    assert run.column("worldSize")[:3] == [1, 1, 3]
    assert run.column("worldSize")[-1] <= 2
    model = AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear"))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, order, losses = torch.optim.AdamW(trained, lr=0.01, betas=(0.9, 0.95)), EpochOrder(40, 0, 1), []
    for step in range(8):
        total = count = 0
        for messages in (chats[order[position]] for position in range(5 * step, 5 * step + 5)):
            prompt = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"])
            tokens = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
            scores = model(tokens).logits[0, prompt - 1 : -1]
            total += torch.nn.functional.cross_entropy(scores, tokens[0, prompt:], reduction="sum")
            count += len(scores)
        optimizer.zero_grad()
        (total / count).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        losses.append(total.item() / count)
    assert run.column("loss") == pytest.approx(losses, abs=1e-4)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run.output / "adapter")
    torch.testing.assert_close(adapted.state_dict(), model.state_dict(), rtol=0, atol=1e-4)
    merged = AutoModelForCausalLM.from_pretrained(run.output / "pretrained")
    torch.testing.assert_close(merged.state_dict(), model.merge_and_unload().state_dict(), rtol=0, atol=1e-4)


def test_only_the_answers_and_their_ends_are_targets(tmp_path, tokenizer):
    chats = [chat("One?", "Ein 🙂", "Two?", "Zwei\r\nzwo", "Unanswered"), chat("Three?", "Drei")]
    chats[0][:0] = [*chat("None?"), {"role": "assistant", "content": "Wrong", "weight": 0}]

    (first, second), warnings = read(save(tmp_path / "a.jsonl", chats), tokenizer)

    assert first[1] == "Ein 🙂<|im_end|>\nZwei\nzwo<|im_end|>\n"
    assert second == (tokenizer.apply_chat_template(chats[1], tokenize=False), "Drei<|im_end|>\n")
    assert not warnings


def test_each_answer_is_a_sample_if_the_template_rewrites_past_ones(tmp_path, tokenizer):
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:{% if loop.last and m.role == 'assistant' %} hm{% endif %} {{ m.content }}"
        "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )

    texts, _ = read(save(tmp_path / "a.jsonl", [chat("a", "b", "c", "d")]), tokenizer)

    assert texts == [
        ("user: a\nassistant: hm b\n", " hm b\n"),
        ("user: a\nassistant: b\nuser: c\nassistant: hm d\n", " hm d\n"),
    ]


def test_what_is_cut_or_passed_over_is_counted(tmp_path, tokenizer):
    odd = [chat("a"), None, chat("a " * 99, "b"), chat("a", "b " * 99), chat("a", "b<|im_end|>")]
    save(tmp_path / "a.jsonl", [*odd, chat("a", "b")])
    (tmp_path / "README.md").write_text("Chats.")

    texts, warnings = read(tmp_path, tokenizer, context=60)

    assert len(texts) == 2
    assert warnings == [
        f"passed over 1 file: {tmp_path}/README.md (it has no chats)",
        "passed over 2 chats with no answer from the assistant",
        "passed over 1 chat whose answer begins beyond --context 60",
        "cut 1 chat short at --context 60",
        "passed over 1 chat whose text spells one of the model's special tokens",
    ]


def test_chats_read_the_same_from_each_format(tmp_path, tokenizer):
    import pyarrow.parquet

    chats = [chat("a", "b"), [{"role": "user", "content": "c", "name": "x"}, {"role": "assistant", "content": "d"}]]
    records = [{"messages": messages} for messages in chats]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=1), encoding="utf-16", newline="\r\n")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")

    expected = read(save(tmp_path / "a.jsonl", chats), tokenizer)

    assert read(save(tmp_path / "strings.jsonl", map(json.dumps, chats)), tokenizer) == expected
    assert read(tmp_path / "a.json", tokenizer) == read(tmp_path / "a.parquet", tokenizer) == expected


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ("hello", "field 'messages' is \"hello\", not a list of messages"),
        (["hello"], "messages[0] is not a message"),
        ([{"from": "human", "value": "a"}], "messages[0] is not a message"),
        ([{"role": "bot", "content": "a"}], 'messages[0].role is "bot", not one of system'),
        (chat("a", 7), "messages[1].content is 7, not a string"),
        (chat("a", "\ud83d"), "messages[1].content has half of a surrogate pair"),
    ],
)
def test_a_bad_chat_is_named_by_line_and_field(tmp_path, tokenizer, bad, words):
    with pytest.raises(InputError, match=re.escape(f"a.jsonl, line 2: {words}")):
        read(save(tmp_path / "a.jsonl", [chat("a", "b"), bad]), tokenizer)


def test_an_adapter_does_not_resume_on_other_frozen_weights():
    options = parse_options(["--model=base", "--lora"])
    first, second = (Origin(options, "text", torch.nn.Linear(2, 2).requires_grad_(False)) for _ in range(2))

    with pytest.raises(ValueError, match="began with frozen weights of SHA-256"):
        second.load_state_dict(first.state_dict())


def test_chats_and_adapters_need_a_model(tmp_path, python):
    refused = finish(start([*python, *GPT, f"--data={save(tmp_path / 'a.jsonl', [chat('a', 'b')])}"]), tmp_path, 2)

    assert refused.text.startswith("error: --data holds chats, which need --model")
    with pytest.raises(InputError, match="--lora needs --model"):
        parse_options(["--lora"])
