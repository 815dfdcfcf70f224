"""The metric `flops`, against torch's own count of plain passes."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from runs_helpers import metrics
from torch.utils.flop_counter import FlopCounterMode

import stridewise
from stridewise.core.arrays import as_tokens
from stridewise.core.cost import Work
from stridewise.core.samples import Request
from stridewise.engine.actors import ActorSpec, load_actors
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import ModelSettings
from stridewise.trainer.context import RolloutContext, StepContext
from stridewise.trainer.data_order import Order
from stridewise.trainer.play import Sampling


def counted(folder, prompt, tokens, backward=False):
    """Count a plain pass over one response. Of the square that torch counts for attention, keep the causal half."""
    model = tiny.plain_model(folder)
    inputs = torch.tensor([[*prompt, *tokens[:-1]]])
    with FlopCounterMode(display=False) as counter:
        logits = model(inputs, logits_to_keep=len(tokens)).logits
        if backward:
            logits.sum().backward()
    by_operator = counter.get_flop_counts()["Global"]
    length = inputs.shape[1]
    attention = by_operator[torch.ops.aten.bmm]
    return by_operator[torch.ops.aten.mm] + attention * (length + 1) // (2 * length)


@pytest.fixture
def run(tiny_model, tiny_data, tmp_path):
    small = {"model": tiny_model, "data": tiny_data, "device": "cpu", "dtype": "float32"}
    small |= {"prompts": 3, "group_size": 1, "max_new_tokens": 12, "steps": 1}

    def train(name="run", **settings):
        folder = stridewise.train(out=tmp_path / name, settings=small | settings).folder
        return metrics(folder)[0], pq.read_table(folder / "rollouts").to_pylist()

    return train


def total(folder, records, backward=False):
    return sum(counted(folder, record["prompt"], record["tokens"], backward) for record in records)


@pytest.mark.parametrize(("settings", "forward", "both"), [({}, 1, 1), ({"loss.kl": 0.1, "loss.updates": 2}, 2, 2)])
def test_a_step_counts_its_sampling_and_the_learners_passes(run, tiny_model, settings, forward, both):
    line, records = run(method=lambda group: [1], **settings)
    assert line["flops"] == forward * total(tiny_model, records) + both * total(tiny_model, records, backward=True)


def test_a_teachers_pass_is_counted_at_its_own_size(run, tiny_model, tmp_path):
    teacher = tiny.save_model(tmp_path / "teacher", num_hidden_layers=3, hidden_size=64)
    line, records = run(method=lambda g, context: context.logprobs(g, "teacher"), **{"models.teacher": str(teacher)})
    student = total(tiny_model, records) + total(tiny_model, records, backward=True)
    assert line["flops"] == student + total(teacher, records)


def test_a_continuation_counts_only_what_follows_its_cached_prefix(run, tiny_model):
    expected = []

    def branching(group, context):
        [response] = group
        cut = len(response.tokens) // 2
        [[rest]] = context.continuations([(response, cut)], 1)
        start = [*response.prompt, *response.tokens[:cut]]
        cached = counted(tiny_model, start[:-1], start[-1:]) - 2 * tiny.SIZES["hidden_size"] * len(tiny.WORDS)
        expected.append(counted(tiny_model, start, rest.tokens) - cached)
        return [1]

    assert run(method=branching)[0]["flops"] - run("plain", method=lambda group: [1])[0]["flops"] == sum(expected)


def test_a_second_models_samples_are_counted_at_its_own_size(tmp_path):
    settings = ModelSettings(model=str(tiny.save_model(tmp_path, num_hidden_layers=3)), device="cpu")
    actors = load_actors({"critic": ActorSpec(ModelSource(settings))}, settings, 1.0)
    context = StepContext(RolloutContext(None, None, Order([], 0, 0), Sampling(1, 9, 1.0), 0), actors, 4)
    [[critique]] = context.sample([Request(as_tokens([1, 7, 4]), 1, 9, 1.0, 0)], "critic")
    assert context.flops == counted(tmp_path, [1, 7, 4], critique.tokens) and critique.weights_version == 3


def test_refills_and_probes_are_counted(run):
    common = {"group_size": 2, "keep_uniform": True, "loss.mini_batches": 1}
    plain = run("plain", **common)[0]
    refilled = run("refilled", **common, **{"dapo.refills": 3, "max_new_tokens": 12})[0]
    assert refilled["refilled_groups"] >= 3 and refilled["flops"] > 1.2 * plain["flops"]
    for potential in ("sampled", "likelihood"):
        assert run(potential, method="shape", **common, **{"shape.potential": potential})[0]["flops"] > plain["flops"]


def test_sft_counts_a_forward_and_a_backward_pass(tiny_model, tmp_path):
    data = [{"prompt": "say 1 ?", "response": "so 1"}]
    settings = {"steps": 1, "prompts": 1, "device": "cpu", "dtype": "float32"}
    [line] = metrics(stridewise.sft(model=tiny_model, data=data, out=tmp_path, settings=settings).folder)
    assert line["flops"] == counted(tiny_model, [tiny.BOS, 7, 4, 11], [9, 4, tiny.EOS], backward=True)


@pytest.mark.parametrize("seed", range(10))
def test_work_counts_each_distinct_beginning_of_a_group_once(seed):
    [group] = tiny.random_groups(seed, groups=1, size=8, longest=6)
    cached = np.random.default_rng(seed).integers(len(group.prompt))
    sequences = [(*group.prompt, *rollout.tokens[:-1]) for rollout in group.rollouts]
    computed = {sequence[:stop] for sequence in sequences for stop in range(cached + 1, len(sequence) + 1)}
    predictions = sum(rollout.mask.sum() for rollout in group.rollouts)
    assert Work.of([group], cached) == Work(len(computed), predictions, sum(map(len, computed)))
