"""Made-up records with a known fault, or none, and the noise of real ones."""

import numpy as np
import pytest
from analysis.report import made

from stridewise.analysis.answers import Answered, Reply
from stridewise.analysis.diagnosis.records import Records
from stridewise.analysis.diagnosis.series import Series
from stridewise.analysis.diagnosis.watch import Watch, diagnose_run
from stridewise.utils import files

GAMED = "The reward is being gamed"
COLLAPSED = "The policy has collapsed"
UNMOVED = "The policy is not moving"
CUT_OFF = "Many responses were cut off"
GAIN = "Some of the gain may be only in how responses end"


def titles(folder):
    return [found.title for found in diagnose_run(folder)]


def simulated(chances, seed=0, prompts=8, more=lambda step, accuracy: {}):
    """Problems differ much in how hard they are, as real ones do. Entropy falls unless `more` says otherwise."""
    rng = np.random.default_rng(seed)
    lines = []
    for step, chance in enumerate(chances, 1):
        accuracy = float(rng.binomial(8, rng.beta(chance + 1e-3, 1.001 - chance, prompts)).mean() / 8)
        usual = {
            "accuracy": accuracy,
            "reward": accuracy,
            "entropy": (1 - 0.5 * step / len(chances)) * rng.normal(1, 0.05),
            "response_tokens": rng.normal(50, 2),
        }
        lines.append(made.metrics(step, **usual | more(step, accuracy)))
    return lines


def first_found(folder):
    return {found.title: step for step, found in Watch(folder).found.values()}


def evaluate(folder, step, right=0, cut_off=0, no_answer=0, problems=200, changed=200):
    reasons = ["right"] * right + ["cut off"] * cut_off + ["no answer"] * no_answer
    reasons += ["wrong"] * (problems - len(reasons))
    lines = []
    for number, reason in enumerate(reasons):
        is_right = reason == "right"
        reply = Reply(f"{step if number < changed else 0}", 9, reason == "cut off", "5", reason, is_right, is_right)
        lines.append(Answered(f"held-out {number}", f"{number:016x}", "?", "5", None, (reply,)).stored())
    files.write_lines(folder.evaluation(step), lines)


def test_running_sums_give_what_the_values_do():
    rng = np.random.default_rng(0)
    steps = np.flatnonzero(rng.random(100) < 0.7)
    values = rng.normal(3, 2, len(steps))
    series = Series()
    for step, value in zip(steps.tolist(), values.tolist(), strict=True):
        series.add(step, value)
    assert series.noise == pytest.approx(np.mean(np.diff(values) ** 2) / 2)
    for start, stop in rng.integers(0, 100, (50, 2)).tolist():
        inside = values[(start <= steps) & (steps < stop)]
        found = series.over(range(start, stop))
        expected = (len(inside), inside.mean(), inside.var() * len(inside)) if len(inside) else None
        assert (found and (found.count, found.mean, found.squares)) == pytest.approx(expected, abs=1e-8)


def test_the_noise_of_healthy_runs_seldom_sets_anything_off(tmp_path):
    warned = 0
    for seed in range(40):
        prompts = [1, 2, 8, 32][seed % 4]
        start = [0.05, 0.3, 0.6][seed % 3]
        lines = simulated(np.linspace(start, start + 0.1, 80), seed, prompts)
        warned += bool(titles(made.run(tmp_path / str(seed), lines=lines, prompts=prompts)))
    assert warned <= 2


def gamed(step, accuracy, weight=1):
    score = max(0, step - 20) / 2
    return {
        "reward": accuracy + 0.5 + score,
        "reward/grader": accuracy,
        "reward/tidy": 0.5,
        "reward/bonus": weight * score,
        "cut_off": min(score / 5, 1),
    }


@pytest.mark.parametrize("weight", [1, -1])
def test_a_gamed_reward_is_named_with_its_words_and_silences_the_advice_that_would_feed_it(tmp_path, weight):
    lines = simulated([0.6] * 20 + [0.05] * 12, more=lambda step, accuracy: gamed(step, accuracy, weight))
    texts = ["so the answer is 5"] * 20 + ["so \x1b wait wait wait the answer is 4"] * 12
    rollouts = [[made.group([made.row(text, False)])] for text in texts]
    folder = made.run(tmp_path, rollouts, lines, reward=["grader", "r.py:tidy", f"r.py:bonus={weight}"])
    [found] = diagnose_run(folder)
    assert (found.title, found.metric) == (GAMED, "reward/bonus")
    assert "are 'wait' (0.0 to 3.0), '\\x1b'" in found.finding
    assert 20 < first_found(folder)[GAMED] <= 30
    assert not any("Raise max_new_tokens" in earlier.advice for _, earlier in Watch(folder).found.values())


def test_a_reward_with_no_gold_answers_is_gamed_if_it_pays_for_repetition(tmp_path):
    def scored(step, _):
        score = max(0, step - 10) / 10
        return {"accuracy": None, "reward": score, "reward/judge": score, "repetition": min(score, 0.9)}

    [found] = diagnose_run(made.run(tmp_path, lines=simulated([0.5] * 25, more=scored), reward="r.py:judge"))
    assert found.title == GAMED and "repeats itself" in found.finding


def test_a_score_that_rises_while_the_whole_reward_falls_is_not_to_blame(tmp_path):
    def scores(step, accuracy):
        return {"reward": accuracy + step / 1000, "reward/grader": accuracy, "reward/length": step / 1000}

    lines = simulated([0.6] * 20 + [0.0] * 10, more=scores)
    [found] = diagnose_run(made.run(tmp_path, lines=lines, reward=["grader", "r.py:length"], lr=1e-4))
    assert found.title == COLLAPSED and "lr=1e-05" in found.advice


def test_a_slow_fall_shows_in_a_long_run(tmp_path):
    chances = [*np.linspace(0.3, 0.7, 100), *np.linspace(0.7, 0.4, 200)]
    assert titles(made.run(tmp_path, lines=simulated(chances))) == [COLLAPSED]


@pytest.mark.parametrize("steering", ["curriculum", "prefixes"])
def test_accuracy_may_fall_where_problems_are_kept_hard_but_not_to_nothing(tmp_path, steering):
    def found(name, chance):
        more = {"prefix/share": 0.5} if steering == "prefixes" else {}
        lines = simulated([0.9] * 20 + [chance] * 20, more=lambda *_: more)
        return titles(made.run(tmp_path / name, lines=lines, curriculum=steering == "curriculum"))

    assert (found("harder", 0.4), found("ruined", 0.0)) == ([], [COLLAPSED])


def test_a_fall_in_held_out_accuracy_alone_is_no_gamed_reward(tmp_path):
    def scores(_, accuracy):
        return {"accuracy": None, "grader/accuracy": accuracy, "reward/exact": accuracy}

    lines = simulated(np.linspace(0.2, 0.9, 30), prompts=32, more=scores)
    folder = made.run(tmp_path, lines=lines, reward="r.py:exact")
    for step, right in {0: 80, 5: 120, 30: 60}.items():
        evaluate(folder, step, right)
    [found] = diagnose_run(folder)
    assert found.title == COLLAPSED and "from 60% at step 5 to 30% at step 30" in found.finding
    assert "more problems" in found.advice


def test_a_collapse_from_which_the_run_recovered_is_still_told(tmp_path):
    [found] = diagnose_run(made.run(tmp_path, lines=simulated([0.6] * 15 + [0.0] * 10 + [0.7] * 25)))
    assert (found.title, found.advice) == (COLLAPSED, "") and "no longer" in found.finding


def test_a_forks_first_steps_are_not_its_own(tmp_path):
    folder = made.run(tmp_path, lines=simulated([0.8] * 15 + [0.1] * 15))
    assert titles(folder) == [COLLAPSED]
    record = files.read_json(tmp_path / "run.json")
    files.write_json(tmp_path / "run.json", record | {"forked_from": {"checkpoint": "parent", "step": 15}})
    assert titles(folder) == []


def test_a_flat_run_is_called_unmoved_only_if_its_records_are_precise_and_it_had_a_signal(tmp_path):
    def found(name, spread, settings=None, **more):
        rng = np.random.default_rng(1)
        lines = simulated([0.4] * 40, more=lambda *_: {"entropy": rng.normal(1, spread), **more})
        return diagnose_run(made.run(tmp_path / name, lines=lines, lr=1e-6, **settings or {}))

    [flat] = found("flat", 0.03)
    assert flat.title == UNMOVED and "lr=1e-05" in flat.advice
    assert "target_kl=1e-05" in found("rescaled", 0.03, {"target_kl": 1e-6})[0].advice
    assert found("noisy", 0.25) == []
    assert [one.title for one in found("uniform", 0.03, uniform_groups=0.9)] == ["Many groups gave no signal"]


@pytest.mark.parametrize(("right", "changed", "rates"), [(80, 2, ["5e-05"]), (80, 100, []), (96, 16, [])])
def test_unchanged_held_out_responses_show_an_unmoved_policy_early(tmp_path, right, changed, rates):
    folder = made.run(tmp_path, lines=simulated([0.4] * 10, more=lambda *_: {"entropy": 1.0}), lr=1e-6)
    evaluate(folder, 0, 80)
    evaluate(folder, 10, right, changed=changed)
    assert [found.advice.rstrip(".").rpartition("=")[2] for found in diagnose_run(folder)] == rates


@pytest.mark.parametrize(
    ("after", "said"),
    [
        ({"right": 100}, "100% of that gain may come from fewer responses being cut off (60% to 0%) and fewer having"),
        ({"right": 140, "no_answer": 20}, "55% of that gain may come from fewer responses being cut off (60% to 0%)."),
        ({"right": 60, "cut_off": 120, "no_answer": 20}, None),
    ],
)
def test_a_gain_is_split_by_how_responses_end(tmp_path, after, said):
    """Half of the answers are right at first. In the second case, 60 of the 110 more right ones follow from that."""
    folder = made.run(tmp_path, lines=simulated([0.4] * 4))
    evaluate(folder, 0, right=30, cut_off=120, no_answer=20)
    evaluate(folder, 4, **after)
    findings = [found.finding for found in diagnose_run(folder) if found.title == GAIN]
    assert [said in finding for finding in findings] == [True] * bool(said)


@pytest.mark.parametrize(("paid", "is_advised"), [(0.0, True), (2.0, False)])
def test_a_higher_limit_is_not_advised_if_cut_off_responses_earn_more(tmp_path, paid, is_advised):
    group = made.group([made.row("so", True), made.row("so so", False, cut_off=True, reward=paid)])
    lines = [made.metrics(step, cut_off=0.5, **{"reward/length": 1.0}) for step in (1, 2)]
    [found] = diagnose_run(made.run(tmp_path, [[group]] * 2, lines, reward="r.py:length"))
    assert (found.title, "max_new_tokens" in found.advice) == (CUT_OFF, is_advised)


@pytest.mark.parametrize(
    ("late", "expected"),
    [
        ({"entropy": 0.1}, ["Entropy collapsed"]),
        ({"entropy": 0.1, "accuracy": 0.95}, []),
        ({"cut_off": 0.5}, [CUT_OFF]),
        ({"uniform_groups": 0.9}, ["Many groups gave no signal"]),
        ({"uniform_groups": 0.9, "distill/kl": 0.5}, []),
        ({"time_outs": 1}, ["The grader timed out"]),
        ({"missing_rewards": 1}, ["Some responses got no reward"]),
        ({"logprob_gap": 0.02}, ["The log-prob gap is growing"]),
        ({"logprob_gap": 0.3, "replay/share": 0.5}, []),
        ({"no_answer": 0.6}, [COLLAPSED]),
    ],
)
def test_each_metric_warns_in_the_generators_steps_alone(tmp_path, late, expected):
    early = [made.metrics(step, no_answer=0.0) for step in range(1, 11)]
    for phase, wanted in {"generator": expected, "verifier": []}.items():
        lines = early + [made.metrics(step, phase=phase, **late) for step in range(11, 16)]
        assert titles(made.run(tmp_path / phase, lines=lines)) == wanted


def test_a_step_of_a_long_run_asks_no_more_of_the_records_than_one_of_a_short_run(tmp_path, monkeypatch):
    over = Records.over

    def questions(steps):
        lines = simulated([0.4] * (steps + 1), prompts=32)
        watch = Watch(made.run(tmp_path / str(steps), lines=lines[:-1]))
        asked = []
        with monkeypatch.context() as patched:
            patched.setattr(Records, "over", lambda *arguments: asked.append(1) or over(*arguments))
            watch.add_step(lines[-1])
        return len(asked)

    assert questions(600) <= 1.1 * questions(60)
