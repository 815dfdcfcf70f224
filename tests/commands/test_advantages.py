"""Credits on plain arrays, and in verl."""

import json
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import stridewise
from stridewise import InputError, advantages

EXAMPLES = Path(__file__).parents[2] / "examples"
TWO = {"rewards": [1, 0], "groups": [0, 0], "tokens": [[3, 4], [5]]}


def padded(rows, filler):
    return np.array([[*row, *[filler] * (max(map(len, rows)) + 1 - len(row))] for row in rows])


@pytest.mark.parametrize("credit", ["grpo", "stride-ngram", "shape", "mrt"])
def test_the_worked_cases_ragged_and_padded(shared, credit):
    rows = [json.loads(line) for line in (shared / "cases" / "credit.jsonl").read_text().splitlines()]
    rows = rows[::2] + rows[1::2]  # A group's responses need not be neighbours.
    given = {name: [row[name] for row in rows] for name in ("tokens", "entropy", "cuts", "potentials")}
    given |= {"rewards": [row["reward"] for row in rows], "groups": [row["group"] for row in rows]}
    given["settings"], expected = {"max_new_tokens": 64}, [row["expected"][credit] for row in rows]
    for found, own in zip(advantages(credit, **given), expected, strict=True):
        np.testing.assert_allclose(found, own, atol=1e-5)
    given |= {"tokens": padded(given["tokens"], -100), "entropy": padded(given["entropy"], np.nan)}
    found = advantages(credit, **given, mask=given["tokens"] >= 0)
    np.testing.assert_allclose(found, padded(expected, 0), atol=1e-5)


def test_token_weights_are_multiplied_in():
    """Of the four judged tokens under the mask, het keeps the one with the most entropy, at a weight of 4."""
    found = advantages(
        "het",
        rewards=[1, 0, None],
        groups=["a"] * 3,
        mask=np.array([[1, 0, 1], [1, 1, 0], [1, 1, 1]]),
        entropy=[[0.1, 9, 0.9], [0.2, 0.3, 9], [9, 9, 9]],
        settings={"grpo.divide_by_std": False},
    )
    assert found.tolist() == [[0, 0, 2], [0, 0, 0], [0, 0, 0]]


def test_a_function_sees_no_padding_and_torch_is_not_imported():
    script = f"""
import sys, numpy, stridewise
assert not {{"pydantic", "trl"}} & set(sys.modules)
credit, settings = {f"{EXAMPLES}/length_penalty.py:growing"!r}, {{"credit_args.per_token": 1}}
mask = numpy.array([[1, 1, 1], [1, 0, 0]])
print(stridewise.advantages(credit, rewards=[0, 0], groups=[7, 7], mask=mask, step=50, settings=settings).tolist())
assert "torch" not in sys.modules
"""
    out = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True, text=True).stdout
    assert json.loads(out) == [[-0.5, -0.5, -0.5], [0.5, 0, 0]]


@pytest.mark.parametrize(
    ("credit", "change", "said"),
    [
        ("dapo", {}, "dapo is more than a credit"),
        ("shape", {}, "shape needs 'entropy' and 'cuts' and 'potentials'"),
        ("vineppo", {}, "vineppo needs .* Use stridewise.train"),
        ("shape", {"entropy": [[1, 1], [1]], "cuts": [[0], [0]], "potentials": [[0], [0]]}, "max_new_tokens"),
        (f"{EXAMPLES}/monte_carlo.py:at_forks", {}, "at_forks takes a `context`"),
        (f"{EXAMPLES}/potentials.py:discounted", {}, "discounted reads 'potentials'"),
        (f"{EXAMPLES}/credit.py:by_entropy", {}, "by_entropy reads 'entropy'"),
        ("grpo", {"settings": {"dapo.overlong": 0.2}}, "'dapo.overlong' is not a setting of the credit grpo"),
        ("grpo", {"tokens": np.ones((2, 2))}, "no mask"),
        ("grpo", {"tokens": [3, 4]}, "'tokens' needs a row"),
        ("grpo", {"groups": [0]}, "'groups' has 1 rows for 2 rewards"),
        ("grpo", {"mask": [[1, 1], [1, 1]]}, "Response 1: 'tokens' has 1 values"),
        ("grpo", {"rewards": [[0, 1], [0, 0]]}, "not a finite number"),
        ("grpo", {"entropies": []}, "Did you mean 'entropy'"),
    ],
)
def test_what_cannot_be_served_is_named(credit, change, said):
    with pytest.raises(InputError, match=said):
        advantages(credit, **TWO | change)


def test_the_estimator_for_verl(monkeypatch):
    """The stand-in registers and calls an estimator as core_algos.py and ray_trainer.py of verl 0.9.1 do."""
    import torch

    registry = {}
    stand_in = SimpleNamespace(register_adv_est=lambda name: lambda function: registry.setdefault(name, function))
    monkeypatch.setitem(sys.modules, "verl.trainer.ppo.core_algos", stand_in)
    runpy.run_path(str(EXAMPLES / "verl_estimator.py"))
    found, returns = registry["stridewise"](
        token_level_rewards=torch.tensor([[0.0, 1], [0, 0], [0, 0], [0, 0], [0, 0]]),
        response_mask=torch.tensor([[1, 1], [1, 1], [1, 0], [1, 1], [0, 0]]),
        index=np.array(["a", "b", "a", "a", "padding"], dtype=object),
        config=None,
    )
    torch.testing.assert_close(found, torch.tensor([[2.0, 2], [0, 0], [-1, 0], [-1, -1], [0, 0]]), atol=1e-4, rtol=0)
    assert returns is found
    with pytest.raises(InputError, match="stride-ngram needs 'tokens' and 'entropy'"):
        stridewise.advantages("stride-ngram", rewards=[1], groups=[0], mask=[[1]])
