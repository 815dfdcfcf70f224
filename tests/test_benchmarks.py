"""Each benchmark in benchmarks/README.md or results.md runs as written, with tiny sizes. No timing is judged."""

import importlib
import re
import shlex
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest
from critics import write

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "benchmarks/README.md").read_text() + (ROOT / "docs/results.md").read_text()
COMMANDS = sorted(set(re.findall(r"`python benchmarks/(\w+)\.py([^`]*)`", PAGES)))
WIDE = "wide", {"max_new_tokens": 2, "group_size": 2, "dtype": "float32"}
ONE_STEP = "--shape tiny --steps 1 --prompts 1 --tokens 4 --trl-micro-batch 8 --trl-precision mixed"
TWO_STEPS = (
    "--set model=tiny data=arithmetic eval_data=arithmetic eval_limit=2 target=0 steps_between_scores=2 prompts=1 "
    "group_size=2 max_new_tokens=4 seeds=1 trl_micro_batches=2 trl_precision=float32"
)
SMALL = {  # The values are further arguments, the module's constants, and something that it must print.
    "agreement": ("", {}, "Stridewise agrees with"),
    "batching": ("--model tiny --responses 4 --longest 10", {}, r"limit +50: 18 tokens"),
    "checking": ("--rows 10", {}, r"\n +10 "),
    "gap": ("--model tiny --tokens 4", {}, r"Over 32 tokens the mean gap is 0\.0"),
    "grading": ("--responses 20", {}, "20 of 20 verdicts agree"),
    "growth": ("", {"BATCHES": [(1, 2)], "LONG_RUN": 1}, "1 x  2"),
    "guides": ("--model tiny --problems 1 --tokens 64 --set ctrl_r.fit_tokens=200", {}, "Of 8 guided responses"),
    # Most of this run's memory is weights, gradients and moments, so the benchmark's own tolerance tests the plan.
    "memory": ("", {"SIZES": {"wide": ("qwen2", 5, 1024, 4096, 8, 2, 2000)}, "CASES": [WIDE]}, r"\| 80M \|"),
    "methods": ("--model tiny --prompts 1 --tokens 64 --rounds 1", {}, "shape .* x grpo"),
    "report": ("", {"STEPS": 3, "PROMPTS": 2, "TOKENS": 5, "VOCABULARY": 1000, "CASES": {"default": []}}, "default"),
    "step": (ONE_STEP, {}, "times TRL's speed"),
    "time_to_result": (TWO_STEPS, {}, "after   2 steps(?s:.*)times sooner"),
    "traced_memory": ("--sizes 1.5B --prompts 200", {}, r"1\.5B \| LoRA"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "written"), COMMANDS, ids=[name for name, _ in COMMANDS])
def test_a_benchmark_runs(name, written, tmp_path, monkeypatch, capsys):
    more, constants, printed = SMALL[name]
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.chdir(tmp_path)
    importlib.import_module("shapes").save_random_model("tiny", "tiny")
    Path("gsm8k").mkdir()
    write(Path("gsm8k/train.jsonl"), [{"question": f"Halve {2 * n}.", "answer": f"#### {n}"} for n in range(8)])
    # By its path, since a folder of tests may have the same name.
    benchmark = module_from_spec(spec := spec_from_file_location(name, ROOT / f"benchmarks/{name}.py"))
    monkeypatch.setitem(sys.modules, name, benchmark)  # A function is sent to another process by its module's name.
    spec.loader.exec_module(benchmark)
    for constant, value in constants.items():
        monkeypatch.setattr(benchmark, constant, value)
    monkeypatch.setattr(sys, "argv", [name, *shlex.split(written), *more.split()])
    try:
        benchmark.main()
    except SystemExit as ending:
        assert not ending.code
    assert re.search(printed, capsys.readouterr().out)


def test_every_benchmark_with_tiny_sizes_is_listed():
    assert {name for name, _ in COMMANDS} == set(SMALL)
