"""Against public data and its labels."""

import json
import math
import re

import pytest

from stridewise.commands.grade import grade
from stridewise.core.problems import Problem
from stridewise.tasks.data.problems import DataSettings, load_problems
from stridewise.tasks.graders.manager import Completion

MATHS = {
    "gsm8k/train.jsonl": "gsm8k",
    "gsm8k/test.jsonl": "gsm8k",
    "math500/test.jsonl": "math500",
    "aime24/test.jsonl": "aime24",
    "aime25/test.jsonl": "aime25",
    "amc23/test.jsonl": "amc23",
    "minerva/test.jsonl": "minerva",
    "olympiadbench/test.jsonl": "olympiadbench",
    "verl_parquet/amc.parquet": "amc23",
}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def misjudged(reward_manager, responses, labels):
    verdicts = zip(responses, reward_manager.judge(responses), labels, strict=True)
    return [(r.problem.answer, r.text[-80:], v) for r, v, label in verdicts if v.correct is not label]


@pytest.mark.parametrize("name", ["grading.jsonl", "grading-more.jsonl", "grading-prose.jsonl"])
def test_the_shared_cases(shared, name):
    file = shared / "cases" / name
    cases = zip(lines(file), grade(file, settings={"grading_workers": 1}), strict=True)
    assert [case["why"] for case, verdict in cases if verdict.correct is not case["correct"]] == []


def changed(gold):
    """The gold with its first number one higher, or else with one added."""
    other, found = re.subn(r"\d+", lambda digits: str(int(digits[0]) + 1).zfill(len(digits[0])), gold, count=1)
    return other if found else gold + "+1"


@pytest.mark.parametrize("file", MATHS)
def test_each_gold_is_accepted_and_a_changed_one_refused(shared, reward_manager, file):
    problems = load_problems(f"{MATHS[file]}={shared / 'data' / file}", DataSettings(), True).problems
    assert not any(reward_manager.gold_faults(problems))
    for spell, label in (str, True), (changed, False):
        responses = [Completion(problem, f"So \\boxed{{{spell(problem.answer)}}}") for problem in problems]
        assert misjudged(reward_manager, responses, [label] * len(problems)) == []


def test_gsm8k_model_solutions(shared, reward_manager):
    responses, labels = [], []
    for record in lines(shared / "data/gsm8k/example_model_solutions.jsonl"):
        problem = Problem("p", (), record["ground_truth"].rpartition("A: ")[2])
        for solution in (value for value in record.values() if isinstance(value, dict)):
            responses.append(Completion(problem, solution["solution"]))
            labels.append(solution["is_correct"])
    assert len(labels) == 1200
    assert misjudged(reward_manager, responses, labels) == []


def test_processbench_final_answers(shared, reward_manager):
    def letters(question):
        return re.sub(r"\W", "", question)

    data = shared / "data"
    worked = lines(data / "gsm8k/train.jsonl") + lines(data / "gsm8k/test.jsonl")
    golds = {letters(record["question"]): record["answer"].rpartition("#### ")[2] for record in worked}
    golds |= {letters(record["problem"]): record["answer"] for record in lines(data / "math500/test.jsonl")}
    responses, labels = [], []
    for name in "gsm8k", "math":
        for record in json.loads((data / f"processbench/{name}.json").read_text()):
            if gold := golds.get(letters(record["problem"])):
                responses.append(Completion(Problem("p", (), gold), "\n\n".join(record["steps"])))
                labels.append(record["final_answer_correct"])
    assert len(labels) == 425
    assert len(misjudged(reward_manager, responses, labels)) <= 4


def test_cruxeval_published_scores(shared, reward_manager):
    folder = shared / "data/cruxeval"
    stored = json.loads(next(folder.glob("sample_scored_*_output.json")).read_text())
    right = []
    for record in lines(folder / "cruxeval.jsonl"):
        problem = Problem(record["id"], (), record["output"], "code-output", record)
        responses = [Completion(problem, text) for text in stored["raw_generations"][record["id"]]]
        labels = stored["raw_scored_generations"][record["id"]]
        assert misjudged(reward_manager, responses, labels) == []
        right.append(sum(verdict.correct for verdict in reward_manager.judge(responses)))
    scores = [sum(1 - math.comb(10 - n, k) / math.comb(10, k) for n in right) / len(right) for k in (1, 5)]
    assert [round(100 * score, 2) for score in scores] == [34.21, 40.29]


def test_cruxeval_inputs_give_their_outputs(shared, reward_manager):
    records = lines(shared / "data/cruxeval/cruxeval.jsonl")[::40]
    assert not any(reward_manager.gold_faults([Problem(r["id"], (), r["input"], "code-input", r) for r in records]))


def test_tablebench_published_scores(shared, reward_manager):
    records = lines(next((shared / "data/tablebench").glob("o3-mini*.jsonl")))
    for kind, published in ("FactChecking", 83.33), ("NumericalReasoning", 87.5):
        chosen = [record for record in records if record["qtype"] == kind]
        verdicts = reward_manager.judge(
            [Completion(Problem("p", (), r["answer"], "table", r), r["prediction"]) for r in chosen]
        )
        assert round(100 * sum(verdict.reward for verdict in verdicts) / len(chosen), 2) == published
