"""Every method trains with a real tool, on a tiny model for which a whole call is one token."""

import copy
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
import tooling
import torch
from scale import engine_standin
from transformers import LlamaConfig, LlamaForCausalLM

import stridewise
from stridewise.methods.registry import PRESETS

CALL = tooling.call("calculator", expression="6*7")
CRITIQUE = "Step 1: [correct]\nStep 2: [incorrect]\nFinal: [incorrect]"
SMALL = {"prompts": 2, "group_size": 6, "max_new_tokens": 5, "tools": ["calculator"], "max_tool_calls": 2}
CYCLE = {"generator_steps": 1, "rounds": 1, "critiques": 2, "redirections": 3, "measure": False, "critique_tokens": 1}
OWN = {
    "shape": {"shape": {"probes": 2, "probe_tokens": 2}},
    "mrt": {"shape": {"potential": "likelihood", "cuts": "equal"}},
    "vineppo": {"vineppo": {"continuations": 2}},
    "ctrl-r": {
        "ctrl_r": {"states": 2, "fit_tokens": 200, "exponent": 1, "deadline": 1, "sentence_start": False},
        "group_size": 24,
    },
    "stride-feedback": {"feedback": CYCLE, "steps": 3, "prompts": 12, "group_size": 4},
    "tango": {"feedback": CYCLE},
    "distill": {"teacher": "self", "distill": {"hint": "answer"}},
}


def save_model(folder, logits):
    """The model writes these tokens with about these logits, and hardly any other."""
    tokenizer = copy.deepcopy(tooling.tokenizer().hf)
    tokenizer.add_tokens([CALL, CRITIQUE, " so.", " wait", "\\boxed{42}", "\\boxed{7}"])
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "initializer_range": 0.02}
    ends = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], tokenizer.eos_token_id)
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**tiny.SIZES | sizes | ends | {"max_position_embeddings": 4096}))
    model.model.embed_tokens.weight.data[:, 0] = 1
    for token, logit in logits.items():
        model.lm_head.weight.data[tokenizer.convert_tokens_to_ids(token), 0] = (20 + logit) / 32**0.5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calling")
    rows = [{"question": f"What is 6 * 7 + {n} * 0?", "answer": "42"} for n in range(12)]
    (folder / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "phrases.toml").write_text('doubt = ["wait"]')
    logits = {CALL: 0, "<|im_end|>": 0.5, " so.": 0, " wait": -2, "\\boxed{42}": 0, "\\boxed{7}": -1}
    save_model(folder / "verifier", {CRITIQUE: 0})
    return folder, {"model": save_model(folder / "model", logits), "data": str(folder / "sums.jsonl"), **SMALL}


def stored(run):
    return [row for file in sorted((run.folder / "rollouts").iterdir()) for row in pq.read_table(file).to_pylist()]


def turn_starts(row):
    return set(np.flatnonzero(np.diff(np.array(row["mask"], int), prepend=0) == 1).tolist())


@pytest.mark.parametrize("method", PRESETS)
def test_every_method_trains_and_is_replayed(task, tmp_path, method):
    folder, given = task
    given = given | {"steps": 1} | OWN.get(method, {})
    given |= {"patterns": folder / "phrases.toml"} if method.startswith("ctrl-r") else {}
    given |= {"feedback": CYCLE | {"verifier": str(folder / "verifier")}} if "feedback" in given else {}
    rows = stored(run := stridewise.train(method=method, out=tmp_path / "run", settings=given))
    episodes = [row for row in rows if len(turn_starts(row)) > 1]
    assert any(np.any(row["advantage"]) for row in episodes)
    assert not any(np.array(row["advantage"])[~np.array(row["mask"])].any() for row in rows)
    for row, replayed in zip(rows, stridewise.credit(run.folder), strict=True):
        np.testing.assert_allclose(replayed.advantage, row["advantage"], atol=1e-4)

    if name := {"shape": "cuts", "mrt": "cuts", "vineppo": "step_starts"}.get(method):
        assert all(turn_starts(row) <= set(row[name]) and np.array(row["mask"])[row[name]].all() for row in rows)
    if method.startswith("ctrl-r"):
        assert any(np.any(row["guide_logratio"][max(turn_starts(row)) :]) for row in episodes)
    if "feedback" in given:
        reviews = [row["review"] for row in rows if row["review"] and row["review"]["verdicts"]]
        assert any(review["steps"][0].endswith("\nResult: 42") for review in reviews)
        assert any(review["anchor"] for review in reviews) == (method == "stride-feedback")


@pytest.mark.parametrize("method", ["shape", "ctrl-r"])
def test_vllm_in_the_process_plays_the_episodes_of_the_builtin_sampler(task, tmp_path, monkeypatch, method):
    engine_standin.install(monkeypatch)
    given = task[1] | OWN[method] | {"steps": 1, "group_size": 3, "device": "cpu", "method": method}
    given |= {"patterns": task[0] / "phrases.toml"} if method == "ctrl-r" else {}
    theirs, ours = (stored(stridewise.train(out=tmp_path / s, sampler=s, settings=given)) for s in ("vllm", "builtin"))
    assert any(len(turn_starts(row)) > 1 for row in ours)
    for a, b in zip(theirs, ours, strict=True):
        assert a["tokens"] == b["tokens"]
        for name in ("advantage", "guide_logratio"):
            assert a[name] == pytest.approx(b[name], abs=1e-3)


def test_an_audit_compares_credits_that_probe_and_continue_episodes(task):
    def gains(group):
        return [np.repeat(np.diff(r.potentials, append=r.reward), np.diff(r.cuts, append=len(r.tokens))) for r in group]

    def last_turn(group, context):
        """It credits the last turn alone. The prefixes end inside a result, where there is one."""
        places = [int(np.flatnonzero(np.append(True, ~r.mask[1:]))[-1]) for r in group]
        values = [np.mean([c.reward for c in own]) for own in context.continuations(zip(group, places, strict=True), 2)]
        return [(r.reward - v) * (np.arange(len(r.tokens)) >= n) for r, v, n in zip(group, values, places, strict=True)]

    settings = task[1] | OWN["shape"] | {"vineppo": {"continuations": 4}, "limit": 2, "continuations": 2}
    found = stridewise.audit(methods=["grpo", "vineppo", gains, last_turn], settings=settings)
    assert found.agreement["grpo"].value == 0  # Its credit is 0 on results, and the same on all of the policy's tokens.
    assert min(found.agreement[name].value for name in ("vineppo", "gains", "last_turn")) > 0.3


def test_a_verifier_has_an_episode_retried_from_its_wrong_turn(task):
    folder, given = task
    settings = {key: given[key] for key in ("model", "data", "max_new_tokens", "tools")} | {"temperature": 1.0}
    feedback = {"verifier": str(folder / "verifier"), "critique_tokens": 1}
    [result] = stridewise.evaluate(settings=settings | {"feedback": feedback, "retries": 2})
    assert result.retrial.retried > 0
