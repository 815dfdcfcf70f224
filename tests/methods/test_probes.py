"""Probes with a real sampler, on a tiny model that can close a box."""

import json

import numpy as np
import pytest
import tiny

from stridewise.core.arrays import as_tokens
from stridewise.core.problems import Message, Problem
from stridewise.core.protocols import Actor
from stridewise.engine.actors import sampler_for
from stridewise.engine.learner.scorer import TorchScorer
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import ModelSettings
from stridewise.methods.shape.potentials import PotentialProber
from stridewise.methods.shape.settings import ShapeSettings
from stridewise.tasks.envs.question import QuestionEnv
from stridewise.tasks.graders.manager import RewardManager
from stridewise.tasks.graders.probes import GraderProbe
from stridewise.tasks.graders.settings import GradingSettings
from stridewise.trainer.context import RolloutContext, StepContext
from stridewise.trainer.data_order import Order
from stridewise.trainer.play import Sampling

WORDS = [*tiny.WORDS[:8], "}", "<think>", "</think>", "\\boxed{"]


@pytest.fixture(scope="module", params=["llama", "granite"])
def folder(request, tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("boxing"), request.param)
    tiny.tokenizer(words=WORDS).save_pretrained(folder)
    return folder


@pytest.fixture
def probe(folder):
    """Rolls out one group and probes it. Returns the group, the forcer, and the tokens that the probes computed."""
    tokenizer, network, computed = ModelSource(ModelSettings(model=str(folder))).tokenizer, tiny.network(folder), []
    network.module.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: computed.append(inputs[0].numel())
    )

    def run(keep=True, length=12, **settings):
        tokenizer.stop_ids = frozenset()
        answer_probe = GraderProbe(tokenizer, reward_manager, None)
        context = StepContext(
            RolloutContext(
                QuestionEnv(tokenizer, reward_manager),
                tokenizer,
                Order([tiny.PROBLEM], 1, 0),
                Sampling(2, length, 0.9, keep),
                0,
                answer_probe=answer_probe,
            ),
            {"policy": Actor(sampler_for(network), TorchScorer(network))},
            1,
        )
        groups = context.roll_out([tiny.PROBLEM], "rollout")
        computed.clear()
        [group], _ = PotentialProber(ShapeSettings(**settings)).probe(groups, context)
        return group, answer_probe, sum(computed)

    with RewardManager(GradingSettings()) as reward_manager:
        yield run


def test_potentials_equal_plain_prompting(probe, folder):
    """In two tokens the only right answer is `1 }`, so the sampled potential estimates that answer's likelihood."""
    plain, count = tiny.plain_model(folder), 3000
    sampled, answer_probe, _ = probe(segments=3, probes=count, probe_tokens=2)
    likely, _, _ = probe(segments=3, potential="likelihood")
    for by_sampling, by_likelihood in zip(sampled.rollouts, likely.rollouts, strict=True):
        assert len(by_sampling.extras["cuts"]) == 3
        for place, potential, likelihood in zip(
            by_sampling.extras["cuts"],
            by_sampling.extras["potentials"],
            by_likelihood.extras["potentials"],
            strict=True,
        ):
            prefix = by_sampling.tokens[:place]
            prompt = np.concatenate(
                [sampled.prompt, prefix, answer_probe.prompt(tiny.PROBLEM, sampled.prompt, prefix).cue]
            )
            exact = tiny.plain_logprobs(plain, prompt, as_tokens([4, 8]), 0.9)[[0, 1], [4, 8]].sum().exp().item()
            assert likelihood == pytest.approx(exact, rel=1e-4)
            assert potential == pytest.approx(exact, abs=4 * (exact / count) ** 0.5)
    assert (
        sampled.rollouts[0].extras["potentials"][0] == sampled.rollouts[1].extras["potentials"][0]
    )  # the empty prefix is probed once


def test_probes_compute_no_prefix_again_and_share_agreeing_answers(probe, folder):
    if not tiny.network(folder).fast:
        pytest.skip("the plain path keeps no cache")
    settings = {"length": 300, "segments": 8, "probes": 200, "probe_tokens": 2}
    (kept, _, with_cache), (dropped, _, without) = probe(**settings), probe(keep=False, **settings)
    assert with_cache <= 15 * (10 + len(WORDS))  # for each probe its cue, and a row for each distinct first token
    up_to_last_cuts = sum(len(kept.prompt) + rollout.extras["cuts"][-1] for rollout in kept.rollouts)
    assert without - with_cache == up_to_last_cuts  # one prefill for each response
    assert [r.extras["potentials"].tolist() for r in kept.rollouts] == [
        r.extras["potentials"].tolist() for r in dropped.rollouts
    ]


def test_likelihoods_compute_each_response_about_once(probe, folder):
    if not tiny.network(folder).fast:
        pytest.skip("the plain path shares no tokens")
    _, _, computed = probe(length=700, segments=8, potential="likelihood")
    assert computed <= 1.2 * 2 * 700  # Apart, the probes of a response would compute it 3.5 times.


def test_the_cue_closes_open_reasoning(probe):
    _, answer_probe, _ = probe(probes=1)

    def closes(prompt, prefix):
        return answer_probe.prompt(tiny.PROBLEM, as_tokens(prompt), as_tokens(prefix)).cue[0] == 10

    assert closes([1, 9], []) and closes([1], [9, 4])
    assert not closes([1], [4]) and not closes([1, 9], [4, 10, 4])


@pytest.mark.parametrize(("grader", "gold"), [("math", "1"), ("choice", "B"), ("text", "yes")])
def test_each_graders_gold_passes_after_its_cue(grader, gold):
    class Bytes:
        encode = staticmethod(lambda text: as_tokens(list(text.encode())))
        decode = staticmethod(lambda tokens: bytes(tokens.tolist()).decode())

    problem = Problem("", (Message("user", "?"),), gold, grader)
    with RewardManager(GradingSettings()) as reward_manager:
        answer_probe = GraderProbe(Bytes(), reward_manager, None)
        demand = answer_probe.prompt(problem, Bytes.encode("?"), Bytes.encode("Well,"))
        assert demand.ended(demand.gold) and not demand.ended(demand.gold[:-1])
        assert answer_probe.judge([(problem, demand.gold), (problem, Bytes.encode("C}"))]) == [True, False]


def test_a_task_that_cannot_be_probed_is_refused(cli, tiny_model, tmp_path):
    (tmp_path / "code.jsonl").write_text(json.dumps({"question": "say 1", "tests": [{"input": "", "output": "1"}]}))
    (tmp_path / "free.jsonl").write_text('{"question": "say 1"}')
    (tmp_path / "r.py").write_text("def one(completions, **_): return [1] * len(completions)")
    command = "train", "--method", "shape", "--model", tiny_model, "--out", tmp_path / "run"
    command += "--set", "shape.potential=sampled"
    assert "is answered by a program" in cli(*command, "--data", tmp_path / "code.jsonl")[2]
    assert "no gold answer" in cli(*command, "--data", tmp_path / "free.jsonl", "--reward", f"{tmp_path}/r.py:one")[2]
    assert not (tmp_path / "run").exists()
