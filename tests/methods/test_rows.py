"""Episodes of several rows, from an Env that trims its context to the gradient, the stored file and its replay."""

import json
from itertools import groupby

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from runs_helpers import assert_same_run, metrics

import stridewise
from stridewise import InputError
from stridewise.core.arrays import as_tokens
from stridewise.core.env import Env, Observation
from stridewise.core.verdicts import Reason, Verdict
from stridewise.engine.actors import sampler_for
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import ModelSettings
from stridewise.tasks.tools.env import ToolEnv
from stridewise.trainer.continuations import Prefix, continue_and_grade
from stridewise.trainer.play import Sampling
from stridewise.trainer.rescoring import ScoredBatch, changed_scoring
from stridewise.trainer.rollout import roll_out

NOW, SO, AND = 8, 9, 10
RESULT = [AND, NOW]


def summary(turn):
    return [tiny.BOS, SO, int(turn[0])]


class Trimming(Env):
    """The second of four turns gets a result. The others are replaced, with all before them, by a summary."""

    def prompt(self, problem):
        return as_tokens([tiny.BOS, 7, 4])

    def has_turns(self, problem):
        return True

    def call_start(self, turn):
        return len(turn) - 1

    def respond(self, attempts):
        return [reply_to(attempt.rollout) for attempt in attempts]


def reply_to(rollout):
    turn = rollout.tokens[rollout.turn_spans[-1][0] :]
    if rollout.turns == 4:
        return Verdict.of(Reason.RIGHT if turn[0] % 2 else Reason.WRONG)
    return Observation(as_tokens(RESULT)) if rollout.turns == 2 else Observation(as_tokens(summary(turn)), new_row=True)


def seen(prompt, tokens, mask):
    """Each turn with its context, by the Env's rule and without `row_starts`."""
    runs = groupby(zip(tokens, mask, strict=True), key=lambda pair: pair[1])
    first, second, third, fourth = ([token for token, _ in run] for chosen, run in runs if chosen)
    contexts = [prompt, summary(first), summary(first) + second + RESULT, summary(third)]
    return list(zip(contexts, [first, second, third, fourth], strict=True))


def plain(model, turns):
    """The turns' log-probs, end to end."""
    each = [tiny.plain_logprobs(model, as_tokens(c), as_tokens(turn))[range(len(turn)), turn] for c, turn in turns]
    return torch.cat(each)


def plain_of(model, record):
    return plain(model, seen(record["prompt"], record["tokens"], record["mask"]))


@pytest.fixture
def train(tiny_model, tiny_data, tmp_path, monkeypatch):
    for name in ("has_turns", "call_start", "respond"):
        monkeypatch.setattr(ToolEnv, name, getattr(Trimming, name))
    small = {"model": tiny_model, "data": tiny_data, "device": "cpu", "dtype": "float32", "lr": 1e-3}
    small |= {"prompts": 2, "group_size": 4, "max_new_tokens": 4, "steps": 1}

    def run(name="run", **settings):
        folder = stridewise.train(out=tmp_path / name, settings=small | settings).folder
        return folder, pq.read_table(folder / "rollouts").to_pylist()

    return run


@pytest.fixture(scope="module")
def engine(tiny_model):
    return sampler_for(tiny.network(tiny_model)), ModelSource(ModelSettings(model=tiny_model)).tokenizer


@pytest.mark.parametrize("micro_batch_tokens", [8, 2048])
def test_what_is_trained_on_is_what_the_model_saw(train, tiny_model, micro_batch_tokens):
    run, records = train(micro_batch_tokens=micro_batch_tokens)
    model = tiny.plain_model(tiny_model)
    loss = 0
    for record in records:
        logprobs = plain_of(model, record)
        np.testing.assert_allclose(np.array(record["logprobs"])[record["mask"]], logprobs.detach(), atol=1e-5)
        assert [record["tokens"][start : start + 2] for start in record["row_starts"]] == [[tiny.BOS, SO]] * 2
        loss -= logprobs @ torch.tensor(record["advantage"])[record["mask"]]
    (loss / sum(sum(record["mask"]) for record in records)).backward()
    norm = torch.cat([weight.grad.ravel() for weight in model.parameters()]).norm().item()

    [line] = metrics(run)
    assert line["logprob_gap"] < 1e-5
    assert line["grad_norm"] == pytest.approx(norm, rel=1e-3) and norm > 0


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "stride-ngram", "ngram.n": 1},
        {"method": "het"},
        {"method": "shape", "shape.probes": 2, "shape.probe_tokens": 2},
        {"method": "vineppo", "vineppo.continuations": 1},
        {"method": "grpo", "loss.kind": "gspo", "loss.kl": 0.1, "loss.mini_batches": 2},
    ],
    ids=lambda settings: settings["method"],
)
def test_a_method_trains_on_rows_and_replays_them(train, settings):
    run, records = train(**settings)
    assert metrics(run)[0]["logprob_gap"] < 1e-5 and any(any(record["advantage"]) for record in records)
    for credited, record in zip(stridewise.credit(run), records, strict=True):
        np.testing.assert_allclose(credited.advantage, record["advantage"], atol=1e-4)


def test_a_run_with_rows_resumes_exactly(train):
    train("broken")
    assert_same_run(train("broken", steps=2)[0], train("whole", steps=2)[0])


def test_a_potential_is_probed_in_the_row_of_its_cut(train, tiny_model):
    from stridewise.tasks.graders.probes import GraderProbe

    _, records = train(method="shape", **{"shape.potential": "likelihood", "shape.segments": 4})
    tokenizer = ModelSource(ModelSettings(model=tiny_model)).tokenizer
    model = tiny.plain_model(tiny_model)
    for record in records:
        problem = tiny.Problem("", (), record["answer"])
        forced = GraderProbe(tokenizer, None, None).prompt(problem, as_tokens(record["prompt"]), as_tokens([]))
        contexts = [context for context, _ in seen(record["prompt"], record["tokens"], record["mask"])]
        expected = [plain(model, [([*c, *forced.cue], forced.gold.tolist())]).sum().exp().item() for c in contexts]
        assert record["potentials"] == pytest.approx(expected, rel=1e-3)


def test_a_credit_scores_each_row_in_its_own_context(train, tiny_model):
    other, found = [tiny.BOS, 11], []

    def credit(group, context):
        found.extend(zip(context.logprobs(group), context.logprobs(group, prompts=[other] * len(group)), strict=True))
        return [r.grpo for r in group]

    _, records = train(method=credit)
    model = tiny.plain_model(tiny_model)
    for record, (after_own, after_other) in zip(records, found, strict=True):
        np.testing.assert_allclose(after_own, record["logprobs"], atol=1e-5)
        expected = plain_of(model, record | {"prompt": other}).detach()
        np.testing.assert_allclose(after_other[record["mask"]], expected, atol=1e-5)


def test_a_continuation_goes_on_from_any_token_of_any_row(engine, tiny_model):
    sampler, tokenizer = engine
    sampling = Sampling(1, 4, 1.0, weights_version=7)
    [group] = roll_out([tiny.PROBLEM], [0], sampler, Trimming(), tokenizer, sampling)
    [episode] = group.rollouts
    prefixes = [Prefix.of(group, episode, length) for length in range(len(episode.tokens))]
    continued = continue_and_grade(prefixes, range(len(prefixes)), sampler, Trimming(), tokenizer, sampling)

    model = tiny.plain_model(tiny_model)
    for prefix, [rest] in zip(prefixes, continued, strict=True):
        whole = seen(group.prompt.tolist(), [*prefix.tokens, *rest.tokens], [*prefix.mask, *rest.mask])
        expected = plain(model, whole)[-rest.length :].detach()
        np.testing.assert_allclose(rest.logprobs[rest.mask], expected, atol=1e-5)
        rows = rest.rows(prefix.group((rest,)).prompt)
        trained = [tiny.plain_logprobs(model, r.prompt, r.tokens)[range(len(r.tokens)), r.tokens][r.mask] for r in rows]
        np.testing.assert_allclose(torch.cat(trained).detach(), expected, atol=1e-5)
        assert rest.weights_version == 7


def test_only_the_last_row_must_fit_the_context_and_a_guide_hears_of_all(engine, monkeypatch):
    sampler, tokenizer = engine
    monkeypatch.setattr(tokenizer, "stop_ids", frozenset())
    requests = []

    class Recording:
        def sample(self, asked):
            requests.extend(asked)
            return sampler.sample(asked)

    def episode(context):
        monkeypatch.setattr(tokenizer, "context", context)
        return roll_out([tiny.PROBLEM], [0], Recording(), Trimming(), tokenizer, Sampling(1, 4, 1.0))[0].rollouts[0]

    fitting = episode(context=13)
    assert (fitting.turns, fitting.length, len(fitting.tokens)) == (4, 16, 24)
    history = requests[-1].history
    assert np.concatenate(history.turns).tolist() == fitting.tokens[fitting.mask][:12].tolist() and history.length == 20
    assert episode(context=9).verdict.reason is Reason.CUT_OFF


def test_rescoring_notices_a_context_that_is_no_longer_rewritten(engine, tmp_path):
    class Live(Trimming):
        def has_state(self, problem):
            return True

    class Appending(Live):
        def respond(self, attempts):
            return [Observation(r.tokens) if isinstance(r, Observation) else r for r in super().respond(attempts)]

    sampler, tokenizer = engine
    sampling = Sampling(3, 4, 1.0)
    groups = roll_out([tiny.PROBLEM], [0], sampler, Live(), tokenizer, sampling)
    ScoredBatch(groups, sampling.trainer_state).save(tmp_path / "batch", [tiny.PROBLEM])
    batch = ScoredBatch.load(tmp_path / "batch", [tiny.PROBLEM])
    assert changed_scoring(batch, Live(), tokenizer) is None
    assert "after turn 1 it no longer rewrites the context" in changed_scoring(batch, Appending(), tokenizer)


@pytest.mark.parametrize("starts", [[1, 1], [0], [3], [-1], "x"])
def test_stored_row_starts_are_checked(tmp_path, starts):
    record = {"group": 0, "tokens": [4, 5, 6], "mask": [1, 0, 1], "reward": 1, "row_starts": starts}
    (tmp_path / "rollouts.jsonl").write_text(json.dumps(record))
    with pytest.raises(InputError, match="'row_starts' must"):
        list(stridewise.credit(tmp_path / "rollouts.jsonl"))
