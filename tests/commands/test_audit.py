import json
from pathlib import Path

import numpy as np
import pytest
import tiny

import stridewise
from stridewise.methods.values import step_cuts

WORDS = [*tiny.WORDS[:-1], "."]
CREDITS = """
def decisive(group): return [1.0 * (r.tokens == 9) - (r.tokens == 10) for r in group]  # so, and
def backwards(group): return [-advantage for advantage in decisive(group)]
"""


@pytest.mark.parametrize(
    ("pieces", "cuts"),
    [
        (["It", " is", " 3", ".", "5", ".", " So", " yes", "."], [0, 6]),
        (["1", ".", " Add", "\n", "\n", "2", ".", " Stop", ".", ""], [0, 4]),
        (["go", "6", ".", "on", "7", ".", "8", "!"], [0, 3]),
        (["yes"], [0]),
    ],
)
def test_steps_are_lines_and_sentences(pieces, cuts):
    assert step_cuts(pieces, 16).tolist() == cuts


def test_the_audit_finds_the_step_that_decides(cli, tmp_path):
    """The model is taught to toss a coin in its second sentence: after `so` it is right, after `and` wrong."""
    model = tiny.save_model(tmp_path / "model")
    tiny.tokenizer(words=WORDS).save_pretrained(model)
    lessons = [
        {"prompt": "say", "response": f"now . {word} . now . say {answer}"} for word, answer in (("so", 1), ("and", 0))
    ]
    (tmp_path / "lessons.jsonl").write_text("\n".join(map(json.dumps, lessons)))
    run = stridewise.sft(
        model=model, data=tmp_path / "lessons.jsonl", out=tmp_path / "sft", steps=120, prompts=2, lr=5e-3
    )
    (tmp_path / "problems.jsonl").write_text('{"question": "say", "answer": "1"}\n' * 6)
    (tmp_path / "c.py").write_text(CREDITS)
    methods = ["grpo", f"{tmp_path}/c.py:decisive", f"{tmp_path}/c.py:backwards", "shape,shape.segments=2"]
    methods.append(f"{Path(__file__).parents[2]}/examples/monte_carlo.py:at_forks,credit_args.count=8")
    command = ["audit", "--model", run.model, "--data", tmp_path / "problems.jsonl", "--max-new-tokens", 12]
    command += [part for method in methods for part in ("--method", method)]

    result = json.loads(cli(*command, "--json")[1])
    agreement = [result["agreement"][method]["value"] for method in methods]
    assert agreement[0] == 0 and agreement[1] > 0.85 and agreement[2] == -agreement[1] and np.isfinite(agreement[3])
    assert agreement[4] > 0.3
    assert result["ceiling"]["value"] > 0.75
    assert result["steps"] == pytest.approx(4 * result["responses"], rel=0.1)
    assert 0 < result["entropy"]["token_overlap"] <= 1
    assert "grpo x entropy" in cli(*command)[1]
