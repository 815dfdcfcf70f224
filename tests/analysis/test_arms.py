import json
from pathlib import Path

import numpy as np
import pytest

import stridewise
from stridewise.analysis.differences import difference
from stridewise.utils import files

STORED = Path(__file__).parents[1] / "released" / "format-1" / "eval"


def evaluation(folder, right, **settings):
    """Write the output of `eval --out`, with one response to each problem."""
    manifest, line = files.read_json(STORED / "eval.json"), files.read_lines(STORED / "responses-1.jsonl")[0]
    files.write_json(folder / "eval.json", manifest | {"settings": manifest["settings"] | settings})
    replies = [line["responses"][0] | {"correct": bool(one), "reward": float(one)} for one in right]
    lines = [line | {"key": f"{place:02}", "responses": [reply]} for place, reply in enumerate(replies)]
    files.write_lines(folder / "responses-1.jsonl", lines)
    (folder / "results.jsonl").write_text(json.dumps({}) + "\n")


def test_a_folder_of_evaluations_is_the_seeds_of_one_arm(tmp_path):
    tables = np.random.default_rng(0).random((2, 3, 20)) < [[[0.3]], [[0.7]]]
    for arm, table in zip("ab", tables, strict=True):
        for seed, right in enumerate(table):
            evaluation(tmp_path / arm / str(seed), right, seed=seed, model=f"{arm}-{seed}")
    found = stridewise.compare(tmp_path / "a", tmp_path / "b").equal_steps[1]
    assert (found.seeds, found.accuracy_difference) == (3, difference(*tables.astype(float)))

    evaluation(tmp_path / "b" / "3", tables[1, 0], seed=0)
    with pytest.raises(stridewise.InputError, match="repeat a seed"):
        stridewise.compare(tmp_path / "a", tmp_path / "b")
    evaluation(tmp_path / "b" / "3", tables[1, 0], seed=3, system_prompt="Think.")
    with pytest.raises(stridewise.InputError, match="differ in system_prompt"):
        stridewise.compare(tmp_path / "a", tmp_path / "b")


def test_prefix_values_refuses_another_tasks_question():
    assert 0 < stridewise.prefix_values("start 9 down3 up2 ?", [])[0] < 1
    with pytest.raises(stridewise.InputError, match="not a problem of the plain proving ground"):
        stridewise.prefix_values("What is 7 times 8?", [])
