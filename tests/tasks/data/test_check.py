import json
import subprocess
import sys

from stridewise import check
from stridewise.analysis.duplicates import count_duplicates, count_overlap

GOOD = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(5)]
BAD = [{"question": "None?", "answer": None}, {"question": "Half?", "answer": "\\frac{1}{"}]
WORLD = """
class Echo:
    def problems(self, held_out):
        return [2, 3] if held_out else [0, 1, 2]

    def reset(self, number):
        return f"say {number} ?"

    def step(self, action):
        return "so", 0.0, True
"""


def test_every_fault_is_counted(save):
    repeats = [{"question": "what is  0 + 1?", "answer": 1}, {"question": "What is 1 + 1?", "answer": 3}]
    held_out = save("test.jsonl", [GOOD[2], {"question": "New?", "answer": 0}])
    report = check(data=save("train.jsonl", GOOD + repeats + BAD), eval_data=held_out)
    assert (report.ok, report.problems, report.graders) == (False, 7, {"math": 7})
    assert (report.unreadable, report.ungradable, report.duplicates) == (1, 1, 2)
    assert (report.eval_problems, report.overlap) == (2, 1)
    assert [fault.split(":")[0] for fault in report.faults] == ["train.jsonl, line 8", "train.jsonl, line 9"]
    assert any("another answer" in warning and "line 7" in warning for warning in report.warnings)


def test_sound_rows_are_found_after_any_number_of_broken_ones(save):
    report = check(data=save("a.jsonl", "{broken}\n" * 6000 + json.dumps(GOOD[0])))
    assert (report.unreadable, report.problems, len(report.faults)) == (6000, 1, 20)


def test_overlap_is_seen_through_instructions(save, load):
    plain = save("a.jsonl", GOOD)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": GOOD[0]["question"]}]
    chat[1]["content"] += ' Let\'s think step by step and output the final answer after "####".'
    assert count_overlap(load(plain), load(f"gsm8k={plain}")) == 5
    assert count_overlap(load(save("b.jsonl", [{"prompt": chat, "answer": 1}])), load(plain)) == 1
    assert count_duplicates(load(save("c.jsonl", GOOD * 100))) == 495


def test_exit_codes(save, cli):
    def run(records, *flags):
        code, out, _ = cli("check", "--data", save("a.jsonl", records), "--json", *flags)
        return code, json.loads(out)["problems"]

    assert run(GOOD * 2) == (0, 10)
    assert run(GOOD + BAD) == (2, 5)
    assert run(GOOD + BAD, "--set", "skip_bad_rows=true") == (0, 5)
    assert run(BAD, "--set", "skip_bad_rows=true") == (2, 0)
    assert run([]) == (2, 0)


def test_users_text_stays_text(save, cli):
    code, out, _ = cli("check", "--data", save("a.jsonl", [{"question": "\x1b[2J[bold]One?", "answer": 1}]))
    assert code == 0 and "\\x1b[2J[bold]One?" in out and "\x1b" not in out


def test_a_program_without_tests_is_ungradable(save):
    report = check(data=save("a.jsonl", [{"prompt": "Sort it."}]), benchmark="livecodebench")
    assert (report.ok, report.ungradable) == (False, 1) and "no tests" in report.faults[0]


def test_a_reward_that_fails_is_found_without_a_model(save):
    reward = save("reward.py", "def score(completions, level, **_):\n    return [1 / n for n in level]\n")
    report = check(data=save("a.jsonl", [{"prompt": f"Go {n}.", "level": n} for n in (0, 1)]), reward=f"{reward}:score")
    assert report.problems == 2 and "ZeroDivisionError" in report.warnings[-1]


def test_a_recipe_without_a_model_needs_no_torch(save):
    save("a.jsonl", GOOD)
    recipe = save("r.toml", 'data = "a.jsonl"\r\nout = "run"\r\nsteps = 3\r\n'.encode("utf-16"))
    script = "import sys; from stridewise import check; "
    script += "print(check(sys.argv[1]).problems, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, recipe], text=True) == "5 False\n"


def test_a_trial_step(tiny_model, tiny_data):
    report = check(data=tiny_data, model=tiny_model, max_new_tokens=6, prompts=16)
    assert (report.prompt, report.stop_tokens, report.too_long) == ("<s> say 0 ?", ("</s>",), 0)
    assert report.groups == 8 and 0 < report.groups_with_signal <= 8 and 0 < report.reward < 1
    assert report.step_seconds > 0


def test_long_prompts_and_no_signal(tiny_model, save, cli):
    data = save("a.jsonl", [{"question": "now " * words, "answer": 9} for words in (3, 3000)])
    flags = ["check", "--data", data, "--model", tiny_model, "--max-new-tokens", 3, "--prompts", 2]
    code, out, _ = cli(*flags)
    assert code == 2 and "line 2: its prompt has 3,001 tokens" in out
    code, out, err = cli(*flags, "--set", "skip_bad_rows=true")
    assert code == 0 and "0 of 2" in out and "No group would teach anything" in err


def test_a_world_is_listed_and_tried(save, tiny_model):
    world = save("world.py", WORLD) + ":Echo"
    report = check(data=world, eval_data=world, model=tiny_model, prompts=2, group_size=2, max_new_tokens=2)
    assert (report.ok, report.problems, report.eval_problems, report.overlap) == (True, 3, 2, 1)
    assert report.groups == 2 and "say" in report.prompt
