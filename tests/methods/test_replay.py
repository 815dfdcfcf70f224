from collections import defaultdict

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
import torch

import stridewise
from stridewise.core.arrays import as_tokens
from stridewise.utils import files
from stridewise.utils.errors import InputError

SIZE = 3


def length_parity(completion_ids, **_):
    return [float(len(ids) % 2) for ids in completion_ids]


@pytest.fixture(scope="module")
def settings(tiny_model, tiny_data):
    small = {"model": tiny_model, "data": tiny_data, "device": "cpu", "dtype": "float32", "lr": 3e-2, "prompts": 4}
    return small | {"group_size": 4, "max_new_tokens": 8, "replay.size": SIZE, "reward": [length_parity]}


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    kept = {"steps": 5, "save_every": 1, "keep_checkpoints": 5}
    return stridewise.train(out=tmp_path_factory.mktemp("replay") / "run", settings=settings | kept).folder


def groups_of(run, step):
    groups = defaultdict(list)
    for row in pq.read_table(run / "rollouts" / f"step-{step:06d}.parquet").to_pylist():
        groups[row["group"]].append(row)
    return list(groups.values())


def test_replayed_groups_are_the_latest_with_a_signal_and_cost_no_sampling(run):
    def identity(group):
        return [(row["problem"], row["tokens"], row["logprobs"], row["reward"], row["weights_step"]) for row in group]

    with_signal = []
    problems = []
    for line in files.read_lines(run / "metrics.jsonl"):
        groups = groups_of(run, line["step"])
        fresh = [group for group in groups if not group[0]["replayed"]]
        replayed = [identity(group) for group in groups if group[0]["replayed"]]
        assert len(fresh) == 2 and len(replayed) == min(2, len(with_signal))
        assert all(group in with_signal[-SIZE:] and replayed.count(group) == 1 for group in replayed)
        assert line["sampled_tokens"] == sum(sum(row["mask"]) for group in fresh for row in group)
        assert line["reward"] == pytest.approx(np.mean([row["reward"] for group in fresh for row in group]))
        assert line["replay/share"] == len(replayed) / len(groups)
        with_signal += [identity(group) for group in fresh if len({row["reward"] for row in group}) > 1]
        problems += [group[0]["problem"] for group in fresh]
    assert len(with_signal) > SIZE and len(set(problems)) == 10  # No problem of the epoch was skipped.


def test_the_gradient_weights_each_replayed_token_by_its_truncated_ratio(run, tmp_path):
    stridewise.export(run, step=4, out=tmp_path / "before")
    model = tiny.plain_model(tmp_path / "before")
    rows = [row for group in groups_of(run, 5) for row in group]
    losses = []
    ratios = []
    for row in rows:
        tokens = as_tokens(row["tokens"])
        logprobs = tiny.plain_logprobs(model, as_tokens(row["prompt"]), tokens)[range(len(tokens)), tokens]
        ratios.append((logprobs.detach() - torch.tensor(row["logprobs"])).exp())
        losses.append(-ratios[-1].clamp(max=2) * torch.tensor(row["advantage"]) * logprobs)
    torch.cat(losses).mean().backward()
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
    assert torch.cat(ratios).log().abs().max() > 0.3
    assert files.read_lines(run / "metrics.jsonl")[-1]["grad_norm"] == pytest.approx(float(norm), rel=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"replay.size": 0, "replay.share": 0.25}, "Set replay.size"),
        ({"replay.share": 0.05}, "at least one replayed"),
        ({"replay.share": 0.95}, "one fresh one"),
        ({"replay.size": 1}, "replays 2 groups"),
    ],
)
def test_a_replay_that_could_do_nothing_is_refused(settings, changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        stridewise.train(out=tmp_path / "run", settings=settings | changes)
