"""Folders, hub ids and named benchmarks."""

import base64
import json
import os
import pickle
import re
import zlib
from collections import Counter

import pytest

from stridewise.tasks.data.problems import DataSettings, load_problems
from stridewise.tasks.data.readers.rows import read_rows
from stridewise.utils.errors import InputError


def rows(*answers):
    return [{"question": f"{answer}?", "answer": answer} for answer in answers]


def golds(problems):
    return [problem.answer for problem in problems]


def test_a_folders_splits_are_never_merged(save, tmp_path, load):
    save("data/train-00001.jsonl", rows(2))
    save("data/train-00000.jsonl", rows(1))
    save("data/my_test.csv", "question,answer\n3?,3\n")
    save("dev/a.jsonl", rows(4))
    save("README.md", "About")
    assert golds(load(tmp_path)) == ["1", "2"]
    assert golds(load(tmp_path, held_out=True)) == ["3"]
    assert golds(load(tmp_path, split="validation")) == ["4"]
    with pytest.raises(InputError, match="several parts"):
        list(read_rows(str(tmp_path)))
    with pytest.raises(InputError, match="no split 'hard'"):
        load(tmp_path, split="hard")


def test_a_folder_without_splits_is_read_whole_but_for_other_kinds_of_file(save, tmp_path, load):
    save("contest.jsonl", rows(1))
    save("more/latest.json", json.dumps(rows(2)))
    save("eval_scores.csv", "model,score\nm,1\n")
    save(".cache/x.json", "broken")
    assert [problem.id for problem in load(tmp_path)] == ["contest.jsonl, line 1", "more/latest.json, line 1, record 1"]


def test_training_on_the_only_split_is_warned_of(save, tmp_path, load, capsys):
    save("test.jsonl", rows(1))
    assert golds(load(tmp_path)) == ["1"]
    assert "only the split 'test'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("trian.jsonl", "does not exist. Did you mean 'train.jsonl'"),
        ("folder/train.jsonl", "does not exist"),
        ("gsm8", "Did you mean 'gsm8k'"),
        ("gsm9k=train.jsonl", "no benchmark 'gsm9k'"),
    ],
)
def test_a_wrong_name(save, tmp_path, monkeypatch, load, source, message):
    save("train.jsonl", rows(1))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        load(source)


@pytest.fixture
def datasets(monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    return pytest.importorskip("datasets")


def test_a_saved_dataset(datasets, tmp_path, load):
    splits = {"train": datasets.Dataset.from_list(rows(1, 2)), "test": datasets.Dataset.from_list(rows(3))}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert (golds(load(tmp_path)), golds(load(tmp_path, held_out=True))) == (["1", "2"], ["3"])


def test_a_hub_id_goes_through_datasets(datasets, save, tmp_path, monkeypatch, load):
    """The real `load_dataset`, on a local folder that is laid out as the hub's copy is."""
    save("hub/main/train.jsonl", [{"question": "One?", "answer": "#### 1"}])
    save("hub/main/test.jsonl", [{"question": "Two?", "answer": "#### 2"}])
    files = "".join(f"  - split: {split}\n    path: main/{split}.jsonl\n" for split in ("train", "test"))
    save("hub/README.md", f"---\nconfigs:\n- config_name: main\n  data_files:\n{files}---\n")
    real, asked = datasets.load_dataset, []

    def local(repository, config):
        asked.append(repository)
        return real(str(tmp_path / "hub"), config, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset", local)
    (named,), (plain,) = load("GSM8K", held_out=True), load("someone/sums:main")
    assert (named.answer, plain.answer, plain.question) == ("2", "1", "One?")
    assert "\\boxed{}" in named.question and asked == ["openai/gsm8k", "someone/sums"]
    with pytest.raises(InputError, match="someone/sums:other is no file here"):
        load("someone/sums:other")


@pytest.mark.parametrize(
    ("name", "record", "gold", "grader"),
    [
        ("AIME-2024", {"Problem": "Why?", "Solution": "So.", "Answer": 33}, "33", "math"),
        ("aime25", {"problem": "Why?", "answer": "70"}, "70", "math"),
        ("math", {"problem": "Why?", "solution": "So $\\boxed{\\text{even}}$."}, "\\text{even}", "math"),
        ("olympiadbench", {"question": "Why?", "answer": "2"}, "2", "math"),
        ("boardgameqa", {"example": "Why?", "label": "proved", "proof": "So."}, "proved", "text"),
        ("strategyqa", {"question": "Why?", "answer": False}, "no", "text"),
        ("cruxeval", {"code": "# Why?", "input": "", "output": "' a'"}, "' a'", "code-output"),
        ("cruxeval-input", {"code": "# Why?", "input": "1, 2", "output": "3"}, "1, 2", "code-input"),
        (
            "tablebench",
            {"qtype": "a", "qsubtype": "b", "table": '{"columns": ["Why?"], "data": []}', "question": "?", "answer": 1},
            "1",
            "table",
        ),
    ],
)
def test_the_hubs_layouts(save, load, name, record, gold, grader):
    source = save("a=b.jsonl", [record])
    for (problem,) in load(f"{name}={source}"), load(source, benchmark=name):
        assert (problem.answer, problem.grader) == (gold, grader)
        assert "Why?" in problem.question and "Work it out" in problem.question


def test_gpqas_options_are_shuffled_by_the_question_alone(save, load):
    wrong = {f"Incorrect Answer {n}": f"wrong {n}" for n in (1, 2, 3)}
    records = [{"Question": f"Q{n}", "Correct Answer": "right\n", **wrong} for n in range(400)]
    problems = load("gpqa=" + save("a.jsonl", records))
    assert all(f"\n{problem.answer}. right\n" in problem.question for problem in problems)
    assert all(70 < count < 130 for count in Counter(golds(problems)).values())
    assert golds(load("gpqa=" + save("b.jsonl", records[::-1]))) == golds(problems)[::-1]


def contest(private):
    return {
        "question_content": "Double it.",
        "starter_code": "class Solution:\n    def double(self, n):",
        "metadata": '{"func_name": "double"}',
        "public_test_cases": '[{"input": "1", "output": "2", "testtype": "functional"}]',
        "private_test_cases": base64.b64encode(zlib.compress(private)).decode(),
    }


@pytest.mark.parametrize("protocol", range(6))
def test_livecodebenchs_packed_tests(save, load, protocol):
    (problem,) = load(save("a.jsonl", [contest(pickle.dumps('[{"input": "4", "output": "8"}]', protocol))]))
    tests = [{"input": "1", "output": "2"}, {"input": "4", "output": "8"}]
    assert problem.grading == {"tests": tests, "function": "double"} and "def double" in problem.question


def test_a_pickle_is_never_run(save, load, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(InputError, match=r"line 1.* more than one string"):
        load(save("a.jsonl", [contest(pickle.dumps(MakesAFolder()))]))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("name", "count", "first"),
    [
        ("gsm8k", 1319, "18"),
        ("math500", 500, "\\left( 3, \\frac{\\pi}{2} \\right)"),
        ("aime24", 30, "204"),
        ("aime25", 30, "70"),
        ("amc23", 40, "27"),
        ("minerva", 272, "1.6"),
        ("olympiadbench", 675, "2"),
        ("cruxeval", 800, "[(4, 1), (4, 1), (4, 1), (4, 1), (2, 3), (2, 3)]"),
        ("strategyqa", 229, "no"),
        ("boardgameqa", 200, "disproved"),
        ("tablebench", 42, "1062"),
        ("livecodebench", 10, ""),
    ],
)
def test_real_benchmarks_load_by_name(shared, name, count, first):
    found = load_problems(f"{name}={shared / 'data' / name}", DataSettings(), held_out=True)
    assert (found.name, len(found.problems), found.problems[0].answer) == (name, count, first)


def test_real_golds_agree_with_other_peoples_extractions(shared, load):
    data = shared / "data"
    ours, verls = load(data / "gsm8k/test.jsonl"), load(data / "verl_parquet/gsm8k_test.parquet")
    assert [gold.replace(",", "") for gold in golds(ours)] == golds(verls)
    boxed, given = (load(data / "math500/test.jsonl", answer_column=name) for name in ("solution", "answer"))
    assert [re.sub(r"\s", "", gold) for gold in golds(boxed)] == [re.sub(r"\s", "", gold) for gold in golds(given)]


def test_olympiadbench_states_its_tolerance_and_units(shared, load):
    problems = load(shared / "data/olympiadbench/test.jsonl", benchmark="olympiadbench")
    assert [(p.answer, p.grading["tolerance"]) for p in problems if "tolerance" in p.grading] == [("4.2", 0.1)]
    assert sum("unit" in problem.grading for problem in problems) == 8
