"""Two ranks learn what one does, whatever the method, and whether they shard the weights or not."""

import pytest
import tiny
import torch
from critics import PROMPTS, warmed_up
from scale import launch, ranked
from vision import seeing

from stridewise.methods.registry import PRESETS
from stridewise.utils import files

GUIDED = {"patterns": "{folder}/library.toml", "ctrl_r.fit_tokens": 300, "ctrl_r.states": 4}
GUIDED |= {"loss.mini_batches": 1, "ctrl_r.exponent": 1, "ctrl_r.deadline": 1, "ctrl_r.sentence_start": False}
CRITIQUED = {"model": "{critic}", "feedback.generator_steps": 1, "feedback.rounds": 1, "steps": 3, **PROMPTS}
ONE_STEP = {"steps": 1, "seed": 1}
"""With this seed, the first step has a right answer to learn from."""
AGENT = """
import json
import urllib.request


def agent(row, endpoint):
    text = row["question"]
    for _ in range(2):
        body = json.dumps({"messages": [{"role": "user", "content": text + " so"}]}).encode()
        key = {"Authorization": "Bearer " + endpoint.api_key}
        call = urllib.request.Request(endpoint.base_url + "/chat/completions", body, key)
        with urllib.request.urlopen(call) as reply:
            text = json.load(reply)["choices"][0]["message"]["content"] or ""
    return len(text) % 2
"""
CASES = {
    **{method: {"method": method} for method in PRESETS},
    **{method: {"method": method, **ONE_STEP} for method in ("shape", "mrt")},  # A step has four updates.
    "ctrl-r": {"method": "ctrl-r", **GUIDED},
    "ctrl-r-learned": {"method": "ctrl-r-learned", **GUIDED, "seed": 1},
    "stride-feedback": {"method": "stride-feedback", **CRITIQUED},
    "tango": {"method": "tango", **CRITIQUED},
    "distill": {"method": "distill", "teacher": "{tied}", **ONE_STEP},
    "two-adapters": {"method": "stride-feedback", "lora": 2, **CRITIQUED},
    "an-idle-rank": {"prompts": 1, "group_size": 32, "eval_data": "{data}"},
    "nothing-to-learn": {"group_size": 1},
    "all-terms": {"loss.mean": "sequence", "loss.kl": 0.1, "loss.entropy": 0.1, "loss.updates": 2},
    "mini-batches": {"loss.kind": "gspo", "loss.mini_batches": 3, "loss.mean": "constant", **ONE_STEP},
    "own-loss": {"loss.kind": "{example}", "loss.mini_batches": 2, "loss.kl": 0.1, **ONE_STEP},
    "capped": {"loss.kind": "cispo", "loss.updates": 2, "loss.clip_high": 0.01, **ONE_STEP},
    "checkpointing": {"gradient_checkpointing": True, "model": "{tied}", "target_kl": 0.003},
    "plain-path": {"model": "{plain}"},
    "a-world": {"data": "{world}", "max_turns": 3, "method": "stride-ngram"},
    "a-mixture": {"data.worked": "{worked}", "data.game": "{world}", "data_weights": {"worked": 2, "game": 1}}
    | {"prefix_column": "solution", "replay.size": 4, "max_turns": 3, "prompts": 6, "steps": 3},
    "an-agent": {"agent": "{folder}/agent.py:agent", "method": "vineppo", "vineppo.continuations": 2, **ONE_STEP},
    "images": {"model": "{seeing}", "data": "{pictures}", "freeze_vision": False, "prompts": 2, "loss.entropy": 0.1},
    "sft": {"command": "sft"},
}
ALSO_REPLICATED = {"grpo", "stride-feedback", "two-adapters", "an-idle-rank", "nothing-to-learn", "all-terms"}
ALSO_REPLICATED |= {"mini-batches", "checkpointing", "plain-path", "images", "sft"}
"""The other cases differ from grpo only in what comes before the learner, or in a token's loss."""
KINDS = {case: ("replicated", "sharded") if case in ALSO_REPLICATED else ("sharded",) for case in CASES}
DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=[pytest.mark.cuda, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]
    ),
]


@pytest.fixture(scope="module", params=DEVICES)
def runs(request, tmp_path_factory, tiny_model, tiny_data):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "library.toml").write_text('pause = ["so now"]\nmore = ["and so"]')
    (folder / "agent.py").write_text(AGENT)
    worked = [{"question": f"say {n} ?", "answer": n, "solution": f"now so\nand now\nso {n}"} for n in range(4)]
    files.write_lines(folder / "worked.jsonl", worked)
    places = {
        "worked": folder / "worked.jsonl",
        "folder": folder,
        "data": tiny_data,
        "critic": warmed_up(folder),
        "tied": tiny.save_model(folder / "tied", "gpt2", n_inner=48),
        "plain": tiny.save_model(folder / "plain", "gpt_neox"),
        "world": f"{request.config.rootpath}/tests/tasks/envs/worlds.py:Say",
        "example": f"{request.config.rootpath}/examples/loss.py:soft_sequence",
        "seeing": seeing.save_model(folder / "seeing", "idefics3"),
        "pictures": seeing.save_problems(folder),
    }
    base = {"model": tiny_model, "data": tiny_data, "steps": 2, "prompts": 5, "max_new_tokens": 12, "lr": 1e-3}
    base |= {"max_grad_norm": 0, "micro_batch_tokens": 30, "device": request.param, "dtype": "float32"}

    def job(case, kind, **more):
        own = {
            key: v.format(**places) if isinstance(v, str) and key not in PROMPTS else v
            for key, v in CASES[case].items()
        }
        command = own.pop("command", "train")
        size = {"group_size": 4} if command == "train" else {}
        return {"command": command, "out": str(folder / f"{case}-{kind}"), "settings": base | size | own | more}

    jobs = [job(case, kind, shard=kind == "sharded") for case in CASES for kind in KINDS[case]]
    with launch.ranks(jobs, folder, fresh=True) as processes:
        for case in CASES:
            ranked.run(job(case, "alone"), "0")
        launch.finish(processes)
    return folder


def distance(ours, theirs):
    """Relative, of each weight's gradient from the nearest of its shape: the optimizer lists sharded weights apart."""
    assert sorted(g.shape for g in ours) == sorted(g.shape for g in theirs)
    nearest = [min((a - b).norm() for a in ours if a.shape == b.shape) for b in theirs]
    return torch.stack(nearest).norm() / max(torch.nn.utils.get_total_norm(theirs), 1e-9)


def test_two_ranks_give_the_gradient_of_one(runs, subtests):
    """One test, so that the ranks are started once however the tests are dealt out."""
    for case in CASES:
        alone = launch.gradients_of(runs / f"{case}-alone")
        assert alone
        assert any(g.any() for gradients, _ in alone for g in gradients) == (case != "nothing-to-learn"), case
        for kind in KINDS[case]:
            with subtests.test(f"{case}, {kind}"):
                for rank in (0, 1):
                    shared = launch.gradients_of(runs / f"{case}-{kind}", rank)
                    for (ours, sharded), (theirs, _) in zip(shared, alone, strict=True):
                        assert distance(ours, theirs) <= 1e-4
                        assert sharded == (kind == "sharded" and "lora" not in CASES[case])
                assert (runs / f"{case}-{kind}.1.loaded").exists() == (kind == "replicated")
                if case != "sft":
                    launch.assert_alike(runs / f"{case}-{kind}", runs / f"{case}-alone")
                models = (tiny.stored_weights(runs / f"{case}-{name}" / "model") for name in (kind, "alone"))
                torch.testing.assert_close(*models, atol=1e-3, rtol=0)
