"""What Stridewise needs of a server. The stand-in and a real vLLM server pass the same tests.

STRIDEWISE_TEST_VLLM names a real one that was started as docs/scaling.md says, with a small model, on this machine.
"""

import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from runs_helpers import metrics
from scale.standin import serving

import stridewise
from stridewise.core.arrays import as_tokens
from stridewise.core.problems import Message
from stridewise.core.ranks import ALONE
from stridewise.core.samples import Request
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import ModelSettings
from stridewise.engine.vllm.client import Server
from stridewise.engine.vllm.sampler import ServerSampler
from stridewise.engine.vllm.scorer import ServedSource, ServerScorer
from stridewise.engine.vllm.weight_sync import base_card

REAL = os.environ.get("STRIDEWISE_TEST_VLLM")
KINDS = ["stand-in", pytest.param("vllm", marks=pytest.mark.skipif(not REAL, reason="STRIDEWISE_TEST_VLLM is not set"))]


@pytest.fixture(scope="module", params=KINDS)
def served(request, tiny_model, tiny_data):
    """`gap` is the rounding that is allowed, and `rates` make a large update with full weights and with LoRA."""
    if request.param == "vllm":
        model = base_card(Server(REAL, 60))["root"]
        yield SimpleNamespace(url=REAL, model=model, data="arithmetic", gap=0.08, rates=(1e-4, 2e-3))
    else:
        with serving(tiny_model) as standin:
            yield SimpleNamespace(url=standin.url, model=tiny_model, data=tiny_data, gap=1e-4, rates=(1e-2, 3e-2))


@pytest.fixture(scope="module")
def plain(served):
    model = tiny.plain_model(served.model)

    @torch.no_grad()
    def logprobs(prompt, tokens, temperature):
        tokens = as_tokens(tokens)
        return tiny.plain_logprobs(model, as_tokens(prompt), tokens, temperature)[range(len(tokens)), tokens].numpy()

    return logprobs


@pytest.fixture
def asking(served):
    source = ModelSource(ModelSettings(model=served.model))
    sampler = ServerSampler([Server(served.url, 60)], source, 8, 0, os.urandom(8).hex())
    request = Request(source.tokenizer.render([Message("user", "say 1 ?")]), 4, 10, 0.7, seed=2**63 - 1)
    return lambda **changes: sampler.sample([replace(request, **changes)])[0], request.prompt


def test_logprobs_are_the_models_after_temperature(served, asking, plain):
    ask, prompt = asking
    samples = ask(temperature=1.5)
    assert [(len(s.tokens), s.cut_off) for s in samples] == [(10, True)] * 4  # only `stop_ids` end a response
    assert len({s.tokens.tobytes() for s in samples}) == 4
    assert np.mean([np.abs(s.logprobs - plain(prompt, s.tokens, 1.5)) for s in samples]) < served.gap


def test_a_response_ends_with_its_stop_token_or_when_told(asking):
    ask, _ = asking
    greedy = ask(temperature=0, count=2)
    tokens = greedy[0].tokens.tolist()
    assert greedy[1].tokens.tolist() == tokens
    end = tokens.index(tokens[2]) + 1
    for limit in (end, 10):
        [stopped] = ask(temperature=0, count=1, stop_ids=frozenset({tokens[2]}), max_new_tokens=limit)
        assert (stopped.tokens.tolist(), stopped.cut_off) == (tokens[:end], False)
    [told] = ask(temperature=0, count=1, until=lambda so_far: len(so_far) == 3)
    assert (told.tokens.tolist(), len(told.logprobs), told.cut_off) == (tokens[:3], 3, False)


@pytest.mark.parametrize("lora", [0, 8])
@pytest.mark.parametrize("method", ["stride-ngram", "shape"])
def test_the_server_follows_the_learner_and_is_left_as_it_was(served, asking, plain, tmp_path, method, lora):
    own = {"shape.segments": 2, "shape.probes": 2, "shape.probe_tokens": 4} if method == "shape" else {}
    options = {"model": served.model, "data": served.data, "method": method, "lora": lora, "sampler": served.url}
    options |= {"prompts": 2, "group_size": 4, "max_new_tokens": 12, "temperature": 0.8, "lr": served.rates[bool(lora)]}
    for steps in (2, 3):  # the third step is sampled after a resume; the entropy bonus makes sure of an update
        run = stridewise.train(out=tmp_path / "run", steps=steps, settings=own | {"loss.entropy": 1}, **options)
    lines = metrics(run.folder)
    assert all(line["logprob_gap"] < served.gap and line["entropy"] > 0 for line in lines)

    rows = pq.read_table(run.folder / "rollouts").to_pylist()
    assert all(row["weights_step"] == row["step"] - 1 for row in rows)
    for line in lines[1:]:
        late = [row for row in rows if row["step"] == line["step"]]
        moved = np.concatenate([np.abs(plain(row["prompt"], row["tokens"], 0.8) - row["logprobs"]) for row in late])
        print(f"step {line['step']}: {line['logprob_gap']:.3f} from the learner, {moved.mean():.3f} from the start")
        assert moved.mean() > 3 * served.gap

    ask, prompt = asking
    assert np.mean([np.abs(s.logprobs - plain(prompt, s.tokens, 0.7)) for s in ask()]) < served.gap
    assert len(Server(served.url, 60).call("/v1/models")["data"]) == 1
    assert not (run.folder / ".outbox").exists()


def test_another_model_or_tokenizer_is_refused_at_the_start(served, tmp_path):
    model, tokenizer = tiny.plain_model(served.model), ModelSource(ModelSettings(model=served.model)).tokenizer.hf
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.5 * weight.data.std().nan_to_num() * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "weights")
    tokenizer.save_pretrained(tmp_path / "weights")
    tiny.save_model(tmp_path / "tokenizer")
    tiny.tokenizer(words=[*tiny.WORDS[:3], *tiny.WORDS[:2:-1]]).save_pretrained(tmp_path / "tokenizer")
    for name, message in (("weights", "holds another model"), ("tokenizer", "has another tokenizer")):
        with pytest.raises(stridewise.InputError, match=message):
            stridewise.train(
                model=tmp_path / name, data=served.data, sampler=served.url, max_new_tokens=8, out=tmp_path / "run"
            )


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_known_tokens_are_scored_at_the_runs_temperature(served, plain, temperature):
    source = ServedSource(ModelSettings(model=served.model), None, served.url)
    prompt = source.tokenizer.render([Message("user", "say 1 ?")])
    responses = [source.tokenizer.encode(text) for text in ("1", "now say 2 and 3 ?")]
    scorer = ServerScorer(source, 60, ALONE)
    scores = scorer.score([tiny.group(map(tiny.rollout, responses), prompt)], temperature)
    for tokens, score in zip(responses, scores, strict=True):
        np.testing.assert_allclose(score.logprobs, plain(prompt, tokens, temperature), atol=served.gap)
