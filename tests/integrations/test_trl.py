"""TRL's trainers, resized and with a worker killed, against the stock ones on one process."""

from pathlib import Path

import pytest
import torch

from support.training import Lab, batches_of

# On three workers the shares are unequal, and two get a filler. An epoch of 22 ends on one sample.
BATCH, MICRO, STEPS = 7, 2, 10
RELAUNCH = {"resizeStrategy": "Relaunch", "duration": {"steps": STEPS}}
OF_THE_LAUNCH = ("runtime", "per_second", "total_flos")


@pytest.fixture
def new_lab(tmp_path, python_with_frameworks):
    return lambda name: Lab(tmp_path / name, python_with_frameworks, str(Path(__file__).with_name("trl_scripts.py")))


@pytest.fixture
def compare(new_lab):
    def compare(kind, settings, unlike=(), **more):
        stock, lab, script = new_lab("stock"), new_lab("elastic"), {"kind": kind, "settings": settings, **more}
        stock.output.mkdir()
        expected = stock.run_without_agent({"name": "stock", "batch": BATCH, "steps": STEPS, **script})
        run = lab.run({"name": "elastic", "kill_in": 6, **script}, BATCH, MICRO, resize="3:3,7:2", **RELAUNCH)

        assert (lab.folder / "notes/kill-1").exists()
        sizes = run.column("worldSize")
        assert (sizes[:5], sizes[7:]) == ([1, 1, 1, 3, 3], [2, 2, 2])
        assert "resuming after step 5" in run.text, "the kill cost no step"
        assert "steadystep: warning" not in run.text
        torch.testing.assert_close(run.weights, expected.weights, rtol=0, atol=1e-5)
        (ours,), (theirs,) = lab.notes("history"), stock.notes("history")
        for history in (ours, theirs):  # in step 1 the model is its reference, so rounding decides
            history["logs"][0].pop("rewards/accuracies", None)
        for found, wanted in zip(ours["logs"], theirs["logs"], strict=True):
            names = [name for name in found | wanted if not name.endswith((*OF_THE_LAUNCH, *unlike))]
            assert {name: found[name] for name in names} == pytest.approx({n: wanted[n] for n in names}, abs=1e-4)
        assert ours["recomputes"]
        return lab, stock

    return compare


def test_sft_with_lora_has_the_stock_weights_metrics_and_token_counts(compare):
    lab, _ = compare("SFT", {"lora": True, "include_num_input_tokens_seen": "non_padding"})
    assert {"entropy", "mean_token_accuracy", "num_tokens"} < lab.notes("history")[0]["logs"][0].keys()


@pytest.mark.parametrize("settings", [{"packing": True, "max_length": 32}, {"padding_free": True, "max_length": None}])
def test_sft_on_packed_or_padding_free_batches_counts_no_padding(compare, settings):
    lab, stock = compare("SFT", settings, unlike=["num_tokens"], rows=40)

    lengths = stock.notes("history")[0]["lengths"]
    tokens = sum(lengths[index] for batch in batches_of(len(lengths), BATCH, steps=STEPS) for index in batch)
    assert lab.notes("history")[0]["logs"][-2]["num_tokens"] == tokens


def test_dpo_keeps_its_synced_reference_model_and_weighs_an_sft_term_by_tokens(compare):
    syncing = {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.5}
    compare("DPO", syncing | {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]})


def test_dpo_with_lora_is_not_saved_while_its_adapter_is_turned_off(compare):
    compare("DPO", {"lora": True}, in_reference_pass=True)


def test_dpo_precomputes_its_reference_once_for_all_launches_and_replicas(compare):
    evaluating = {"eval_strategy": "steps", "eval_steps": 4, "per_device_eval_batch_size": 2}
    by_batch = ["eval_entropy", "eval_mean_token_accuracy", "eval_logits/chosen", "eval_logits/rejected"]
    lab, _ = compare("DPO", {"precompute_ref_log_probs": True, **evaluating}, unlike=by_batch)
    assert sum(note["pairs"] for note in lab.notes("precomputed")) == 22 + 12


def test_what_would_depend_on_the_size_is_refused_by_name(new_lab):
    (lab := new_lab("refused")).run_without_agent({"name": "refused"})
    names = ["loss_type aot", "use_weighting", "router_aux_loss_coef", "padding_free"]
    for note, name in zip(lab.notes("refusals"), names, strict=True):
        assert name in note["text"]


def test_a_mix_of_ones_own_still_trains_and_is_told_what_it_loses(new_lab):
    run = new_lab("mixed").run({"name": "mixed_in"}, 4, **RELAUNCH | {"duration": {"steps": 2}})
    assert len(run.log) == 2
    assert "steadystep.integrations.trl keep them" in run.text


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_the_manuals_snippets_train(new_lab, monkeypatch, kind):
    monkeypatch.chdir((lab := new_lab("manual")).folder)
    run = lab.run({"name": "from_the_manual", "kind": kind}, 3, replicas=2, **RELAUNCH | {"duration": {"steps": 2}})

    assert len(run.log) == 2
    assert "steadystep: warning" not in run.text
    assert list(run.output.glob("final/*.safetensors"))
