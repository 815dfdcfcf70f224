"""What a user's credit function can read and sample, and the examples that use it."""

import ast
import itertools
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from runs_helpers import assert_same_run, metrics
from scale import launch

import stridewise
from stridewise import InputError

EXAMPLES = Path(__file__).parents[2] / "examples"
DISCOUNTED, AT_FORKS = f"{EXAMPLES}/potentials.py:discounted", f"{EXAMPLES}/monte_carlo.py:at_forks"
GROWING = f"{EXAMPLES}/length_penalty.py:growing"
FUNCTIONS = """
import dataclasses, pickle, torch
import numpy as np

def note(*values):
    with open(__file__ + ".seen", "ab") as file:
        pickle.dump(values, file)

def everything(group, Scale=1, flag=False, label=""):
    for r in group:
        note(r.logprobs, r.pieces, r.cut_off, r.step, dict(r.columns), r.cuts, r.reward, (Scale, flag, label))
        r.columns.clear()
        r.logprobs[:] = 0
    return [r.grpo for r in group]

def plain(group, context=3):
    note([dataclasses.asdict(r) for r in group], group, repr(group), dataclasses.replace(group[0], grpo=0).step)
    return [r.grpo for r in group]

def branches(group, context):
    for _ in range(2):
        [own] = context.continuations([(group[0], len(group[0].tokens) // 2)], 6)
        note(group[0].tokens, own)
    return [r.grpo for r in group]

def required(group, gamma): return [gamma for r in group]
def past_the_end(group, context): return context.continuations([(group[0], len(group[0].tokens))], 1)
def by_rank(group, context):
    if torch.distributed.get_rank():
        context.continuations([(group[0], 0)], 1)
    return [0 for r in group]

def ones(completion_ids, **_): return [float(ids.count(4) > 0) for ids in completion_ids]
"""


@pytest.fixture
def functions(tmp_path):
    (tmp_path / "c.py").write_text(FUNCTIONS)
    return tmp_path / "c.py"


@pytest.fixture
def small(tiny_model, tiny_data):
    sizes = {"prompts": 3, "group_size": 4, "max_new_tokens": 12, "steps": 2}
    return sizes | {"model": tiny_model, "data": tiny_data, "lr": 1e-3, "device": "cpu", "dtype": "float32"}


def train(out, settings, **more):
    return pq.read_table(stridewise.train(out=out, settings=settings | more).folder / "rollouts").to_pylist()


def noted(functions):
    """Return what the functions have noted since the last call."""
    file, values = Path(f"{functions}.seen"), []
    with file.open("rb") as stream:
        while stream.peek():
            values.append(pickle.load(stream))
    file.unlink()
    return values


def assert_replays(run, rows):
    for credited, row in zip(stridewise.credit(run), rows, strict=True):
        np.testing.assert_allclose(credited.advantage, row["advantage"], atol=1e-5)


@pytest.mark.parametrize("name", ["potentials", "monte_carlo", "loss", "length_penalty", "verl_estimator"])
def test_an_example_is_short_and_imports_only_public_names(name):
    source = (EXAMPLES / f"{name}.py").read_text()
    imports = [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.ImportFrom) and "stridewise" in n.module]
    assert len(source.splitlines()) <= 40 and "import stridewise." not in source
    assert all(n.module == "stridewise" and {a.name for a in n.names} <= {*stridewise.__all__} for n in imports)


def test_a_function_reads_the_same_in_training_and_in_a_replay(cli, small, functions, tmp_path):
    given = small | {"method": "dapo", "credit": f"{functions}:everything", "shape.cuts": "equal", "shape.segments": 2}
    given |= {"credit_args.Scale": ".5", "credit_args.flag": "true", "credit_args.label": '"3"', "dapo.overlong": 0.5}
    run = tmp_path / "run"
    assert cli("train", "--out", run, *(f"--set={key}={value}" for key, value in given.items()))[0] == 0
    rows, live = pq.read_table(run / "rollouts").to_pylist(), noted(functions)
    assert any(row["bonus"] for row in rows) and "probes" not in metrics(run)[0]
    list(stridewise.credit(run))
    for seen in (live, noted(functions)):
        for (logprobs, pieces, cut_off, step, columns, cuts, reward, arguments), row in zip(seen, rows, strict=True):
            assert (logprobs < 0).all() and logprobs.tolist() == row["logprobs"]
            assert [piece.strip() for piece in pieces] == [tiny.WORDS[token] for token in row["tokens"]]
            assert (cut_off, step, reward) == (row["tokens"][-1] != tiny.EOS, row["step"], pytest.approx(row["reward"]))
            assert columns == {"question": row["question"], "answer": row["answer"]}
            assert cuts.tolist() == sorted({0, len(pieces) // 2}) and arguments == (0.5, True, "3")
    with pytest.raises(InputError, match="reads 'potentials'"):
        list(stridewise.credit(run, settings={"credit": DISCOUNTED}))

    functions.unlink()
    assert stridewise.report(run).is_file() and stridewise.export(run, tmp_path / "exported").is_dir()
    assert len(list(stridewise.credit(run, method="grpo"))) == len(rows)


def test_a_function_that_reads_nothing_new_costs_no_samples(small, functions, tmp_path):
    """It may copy, print and pickle its responses, and have a parameter `context` of its own."""
    rows = train(tmp_path / "own", small, method=f"{functions}:plain")
    assert rows == train(tmp_path / "grpo", small)
    assert metrics(tmp_path / "own") == metrics(tmp_path / "grpo")
    assert noted(functions)[0][1][0].tokens.tolist() == rows[0]["tokens"]


@pytest.mark.parametrize(
    ("function", "arguments", "said"),
    [
        ("required", {}, r"Set credit_args\.gamma"),
        ("required", {"gamma": 1, "gama": 1}, r"credit_args\.gama .* Did you mean 'gamma'"),
        ("branches", {"context": 1}, "cannot be set"),
    ],
)
def test_arguments_that_do_not_fit_are_refused_before_weights_load(
    small, functions, tmp_path, function, arguments, said
):
    model = shutil.copytree(small["model"], tmp_path / "model")
    (model / "model.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match=said):
        train(tmp_path / "run", small, model=model, method=f"{functions}:{function}", credit_args=arguments)


def test_discounted_potentials(small, tmp_path):
    """The likelihood of the gold answer gives potentials that are not all 0 on a random model."""
    settings = small | {"steps": 1, "shape.segments": 3, "shape.potential": "likelihood"}
    rows = train(tmp_path / "own", settings, method=DISCOUNTED, credit_args={"gamma": 0.7, "alpha": 100})
    for row, probed in zip(rows, train(tmp_path / "shape", settings, method="shape"), strict=True):
        assert row["cuts"] == probed["cuts"] and all(row["potentials"])
        assert row["potentials"] == pytest.approx(probed["potentials"], rel=1e-4)
        rewards = [other["reward"] for other in rows if other["group"] == row["group"]]
        grpo = (row["reward"] - np.mean(rewards)) / (np.std(rewards, ddof=1) + 1e-4)
        phi = [*row["potentials"], row["correct"]]
        for token, advantage in enumerate(row["advantage"]):
            k = sum(cut <= token for cut in row["cuts"]) - 1
            later = sum(0.7 ** (j - k) * (phi[j + 1] - phi[j]) for j in range(k, len(phi) - 1))
            assert advantage == pytest.approx(grpo + 100 * later, abs=1e-4)
    [own], [shape] = metrics(tmp_path / "own"), metrics(tmp_path / "shape")
    assert (own["sampled_tokens"], own["probes"]) == (shape["sampled_tokens"], shape["probes"])
    assert_replays(tmp_path / "own", rows)


def test_a_growing_length_penalty(small, tmp_path):
    rows = train(tmp_path, small, method=GROWING, steps=3, credit_args={"per_token": 0.1, "ramp": 2})
    for row in rows:
        price = {1: 0.05, 2: 0.1, 3: 0.1}[row["step"]]
        net = [r["reward"] - price * len(r["tokens"]) for r in [row, *rows] if r["group"] == row["group"]]
        np.testing.assert_allclose(row["advantage"], net[0] - np.mean(net[1:]), atol=1e-6)
    assert_replays(tmp_path, rows)


def test_monte_carlo_values_agree_with_enumeration(small, functions, tmp_path):
    """A response of up to four tokens earns 1 if it holds the token 4."""
    settings = small | {"prompts": 1, "steps": 1, "max_new_tokens": 4, "reward": [f"{functions}:ones"]}
    rows, model = (
        train(tmp_path / "run", settings, method=AT_FORKS, credit_args={"count": 500}),
        tiny.plain_model(small["model"]),
    )

    def value(prompt, prefix):
        if 4 in prefix:
            return 1.0
        others = [token for token in range(len(tiny.WORDS)) if token not in (4, tiny.EOS)]
        total = 0.0
        for between in range(4 - len(prefix)):
            ways = torch.tensor([[*prompt, *prefix, *way, 4] for way in itertools.product(others, repeat=between)])
            with torch.no_grad():
                logprobs = model(ways).logits[:, :-1].log_softmax(-1).gather(2, ways[:, 1:, None])
            total += float(logprobs[:, -between - 1 :].sum(1).exp().sum())
        return total

    for row in rows:
        forks = sorted(sorted(range(len(row["tokens"])), key=row["entropy"].__getitem__)[-3:])
        values = [*(value(row["prompt"], row["tokens"][:fork]) for fork in forks), row["reward"]]
        for token, advantage in enumerate(row["advantage"]):
            k = sum(fork <= token for fork in forks)
            assert advantage == pytest.approx(values[k] - values[k - 1] if k else 0, abs=0.07)
    assert max(abs(advantage) for row in rows for advantage in row["advantage"]) > 0.15
    with pytest.raises(InputError, match="a replay has no model"):
        stridewise.credit(tmp_path / "run")


def test_continuations_are_counted_and_a_run_resumes_exactly(small, functions, tmp_path):
    settings = small | {"method": f"{functions}:branches", "reward": [f"{functions}:ones"]}
    rows, calls = train(tmp_path / "whole", settings), noted(functions)
    extra = sum(len(c.tokens) for _, own in calls for c in own)
    assert sum(line["sampled_tokens"] for line in metrics(tmp_path / "whole")) == extra + sum(
        len(r["tokens"]) for r in rows
    )
    for tokens, own in calls:
        wholes = [[*tokens[: len(tokens) // 2], *c.tokens] for c in own]
        assert [c.reward for c in own] == [4 in whole for whole in wholes] and max(map(len, wholes)) <= 12
    assert [c.text for c in calls[0][1]] != [c.text for c in calls[1][1]]
    train(tmp_path / "broken", settings, steps=1)
    train(tmp_path / "broken", settings)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    with pytest.raises(InputError, match="can go on after 0 to"):
        train(tmp_path / "bad", settings, method=f"{functions}:past_the_end")


def test_ranks_sample_together(small, functions, tmp_path):
    settings = small | {"shape.potential": "likelihood"}
    methods = {"forks": AT_FORKS, "potentials": DISCOUNTED, "apart": f"{functions}:by_rank"}
    launch.on_ranks([{"out": tmp_path / n, "settings": settings | {"method": m}} for n, m in methods.items()], tmp_path)
    for name in ("forks", "potentials"):
        rows = train(tmp_path / f"{name}-alone", settings, method=methods[name])
        for shared, row in zip(pq.read_table(tmp_path / name / "rollouts").to_pylist(), rows, strict=True):
            np.testing.assert_allclose(shared["advantage"], row["advantage"], atol=1e-4)
        launch.assert_alike(tmp_path / name, tmp_path / f"{name}-alone")
    assert all(
        "different samples or scores on different ranks" in launch.error_of(tmp_path / "apart", rank) for rank in (0, 1)
    )


def test_a_function_is_an_arm_of_a_study(small, tmp_path):
    settings = small | {"steps": 1, "eval_data": small["data"], "eval_limit": 2, "seeds": 1, "workers": 1}
    lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
    lines += ["[arms.grpo]", "[arms.forks]", f"method = {json.dumps(AT_FORKS)}", "credit_args.count = 1"]
    (tmp_path / "study.toml").write_text("\n".join([*lines, "credit_args.Count = 1"]))
    with pytest.raises(InputError, match=r"credit_args\.Count"):
        stridewise.study(tmp_path / "study.toml", out=tmp_path / "study")
    (tmp_path / "study.toml").write_text("\n".join(lines))
    study = stridewise.study(tmp_path / "study.toml", out=tmp_path / "study")
    assert [standing.arm for standing in study.comparison.equal_steps] == ["grpo", "forks"] and not study.failures
    grpo, forks = (metrics(study.folder / arm / "seed-0")[0]["sampled_tokens"] for arm in ("grpo", "forks"))
    assert grpo < forks <= grpo + 3 * 4 * 3 * 12


def test_a_function_object_is_trained_replayed_audited_and_applied_to_arrays(small, tmp_path):
    def scaled(group, scale=1):
        return [scale * r.reward + r.step for r in group]

    rows = train(tmp_path / "run", small, method=scaled, credit_args={"scale": 3}, group_size=16)
    assert any(row["reward"] for row in rows)
    for credited, row in zip(stridewise.credit(tmp_path / "run", method=scaled), rows, strict=True):
        assert credited.advantage[0] == row["advantage"][0] == 3 * row["reward"] + row["step"]
    assert stridewise.advantages(scaled, rewards=[2], groups=[0], mask=[[1]], step=1)[0].tolist() == [3]

    model = tiny.save_model(tmp_path / "model")
    tiny.tokenizer(words=[*tiny.WORDS[:-1], "."]).save_pretrained(model)
    methods = [lambda group: [r.entropy for r in group], lambda group: [-r.entropy for r in group]]
    found = stridewise.audit(model=model, data=small["data"], max_new_tokens=12, limit=4, methods=methods).agreement
    assert found["<lambda>"].value == pytest.approx(-found["<lambda> 2"].value) != 0
