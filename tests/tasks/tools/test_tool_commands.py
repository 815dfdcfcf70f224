"""Tools reach every command, and a run does not go on with other ones."""

import json

import pyarrow.parquet as pq
import pytest
import quick_grading
import tooling
from runs_helpers import metrics
from tooling import call

import stridewise

TOOL = '''
def double(number: int):
    """Double a number.

    Args:
        number: A number.
    """
    return 2 * number
'''


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    calls = call("double", number=1), call("calculator", expression="1+2")
    return tooling.save_model(tmp_path_factory.mktemp("tools") / "model", *calls)


@pytest.fixture
def options(model, tiny_data, tmp_path):
    (tmp_path / "tool.py").write_text(TOOL)
    tools = ["calculator", f"{tmp_path / 'tool.py'}:double"]
    with quick_grading.in_this_process():
        yield {"model": model, "data": tiny_data, "tools": tools, "max_new_tokens": 12}


def test_a_run_counts_its_calls_and_refuses_an_edited_tool(options, tmp_path):
    options |= {"out": tmp_path / "run", "prompts": 2, "keep_uniform": True}
    run = stridewise.train(**options, steps=1)
    rows, [line] = pq.read_table(run.folder / "rollouts").to_pylist(), metrics(run.folder)
    assert line["tools/used"] == sum(not all(row["mask"]) for row in rows) / len(rows) > 0
    assert line["trained_tokens"] == sum(sum(row["mask"]) for row in rows)
    for old, new, said in ("2 *", "3 *", "its code"), ("Double", "Twice", "its docstring"):
        (tmp_path / "tool.py").write_text(TOOL.replace(old, new))
        with pytest.raises(stridewise.InputError, match=f"The tool .*double has changed.*{said}"):
            stridewise.train(**options, steps=2)


def test_a_run_refuses_other_tools_in_its_records(model, tmp_path):
    def train(name, steps):
        data = [{"question": "say 1", "answer": "1", "tools": [{"name": name}]}]
        stridewise.train(model=model, data=data, grader="text", steps=steps, prompts=1, max_new_tokens=2, out=tmp_path)

    train("one", 1)
    with pytest.raises(stridewise.InputError, match="other data"):
        train("two", 2)


def test_eval_check_and_audit_run_the_tools(cli, options):
    flags = "--model", options["model"], "--data", options["data"], "--max-new-tokens", 12
    flags += tuple(part for tool in options["tools"] for part in ("--tool", tool))
    result = json.loads(cli("eval", *flags, "--json")[1])
    assert result["turns"] > 1 and result["metrics"]["tools/calls/double"] > 0
    code, out, _ = cli("check", *flags, "--prompts", 2)
    assert code == 0 and "double(number)" in out and "tools/calls per episode" in out
    with pytest.raises(stridewise.InputError, match="There is no tool"):
        stridewise.audit(**options | {"tools": "saw"}, methods="grpo")
