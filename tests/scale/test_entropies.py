"""A server gives no entropies. They are computed only if something reads them, and never made up."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from runs_helpers import metrics
from scale.standin import serving

import stridewise
from stridewise.methods.registry import CREDITS


def by_entropy(group):
    return [r.grpo * r.entropy for r in group]


@pytest.fixture(scope="module")
def train(tiny_model, tiny_data):
    small = {"model": tiny_model, "data": tiny_data, "steps": 1, "prompts": 3, "group_size": 4, "max_new_tokens": 6}

    with serving(tiny_model) as server:

        def run(out, **settings):
            stridewise.train(out=out, settings=small | {"sampler": [server.url], "lr": 0.01} | settings)
            return pq.read_table(out / "rollouts").to_pylist()

        yield run


@pytest.mark.parametrize("credit", [*CREDITS, by_entropy])
def test_a_credit_gets_entropies_or_does_not_depend_on_them(train, tmp_path, credit):
    small = {"shape": {"probes": 1, "segments": 2}, "vineppo": {"max_steps": 2}}
    small |= {"distill": {"teacher": "self", "hint": "answer"}} if credit == "distill" else {}
    rows = train(tmp_path / "run", credit=credit, **small)
    unread = credit in ("grpo", "raft", "maxrl", "vineppo", "distill")
    assert all((row["entropy"] is None) == unread for row in rows)
    if unread:
        scored = train(tmp_path / "scored", credit=credit, store_entropy=True, **small)
        assert [row["advantage"] for row in rows] == [row["advantage"] for row in scored]
        assert np.concatenate([row["advantage"] for row in rows]).any()


def test_unread_entropies_cost_no_pass_and_the_update_gives_the_metric(train, tmp_path):
    several = {"loss": {"updates": 2, "mini_batches": 2}}
    scored = train(tmp_path / "scored", store_entropy=True, **several)
    train(tmp_path / "run", **several)
    assert metrics(tmp_path / "run")[0]["flops"] < metrics(tmp_path / "scored")[0]["flops"]
    trained = np.concatenate([row["entropy"] for row in scored if any(row["advantage"])])
    assert metrics(tmp_path / "run")[0]["entropy"] == pytest.approx(trained.mean(), abs=1e-5)

    assert len(list(stridewise.credit(tmp_path / "run", method=lambda group: [r.grpo for r in group]))) == len(scored)
    for method in ("het", by_entropy):
        assert len(list(stridewise.credit(tmp_path / "scored", method=method))) == len(scored)
        with pytest.raises(stridewise.InputError, match=r"'entropy'.*store_entropy=true"):
            list(stridewise.credit(tmp_path / "run", method=method))
