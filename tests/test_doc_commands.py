"""The commands and scripts of the docs run as they are written, but on tiny models and with their sizes capped.

A block that needs a GPU or a server says so in a comment, and is left out. test_benchmarks.py has those of results.md.
A block of Python runs if it imports stridewise or transformers. Any other is a fragment, and is only compiled.
"""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest
import tiny
import tooling
from critics import write
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, Qwen2Tokenizer
from vision import seeing

import stridewise
from stridewise.proving_ground import build

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]}
PAGES["ground"] = ROOT / "recipes/ground/README.md"
FIRST = ["README", "start", "ideas"]
"""The pages that make the runs which later pages read."""
APART = ["ground", "results"]
WHOLE_SCRIPT = re.compile(r"^(import stridewise$|from transformers )", re.MULTILINE)
CAPS = {"prompts": 2, "group.size": 2, "max.new.tokens": 8, "critique.tokens": 8, "eval.limit": 4, "fit.tokens": 200}
CAPS |= {"limit": 4, "steps": 10, "seeds": 1, "max.sampled.tokens": 1}
NEEDS = re.compile(r"#.*\bneeds? (a GPU|GPUs|a server)", re.IGNORECASE)
SET_UP = ("make demo", "make test", "pip install")


def capped(text):
    for name, cap in CAPS.items():
        text = re.sub(rf"(\b{name}(?: = |=| ))(\d[\d_]*)", lambda m, cap=cap: f"{m[1]}{min(int(m[2]), cap)}", text)
    return text


def blocks(page):
    for kind, text in re.findall(r"```(sh|console|python)\n(.*?)```", PAGES[page].read_text(), re.DOTALL):
        if kind == "python":
            compile(text, page, "exec")
            if WHOLE_SCRIPT.search(text):
                yield kind, text
        elif not NEEDS.search(text):
            lines = text.replace("\\\n", " ").splitlines()
            lines = [line[2:] for line in lines if line.startswith("$ ")] if kind == "console" else lines
            yield from ((kind, line) for line in lines if not line.startswith(SET_UP))


@pytest.fixture
def follow(cli, tmp_path, monkeypatch):
    """The working folder has the repository's recipes and examples. A model's name is a folder with a tiny one."""
    for folder in ("examples", "recipes"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for file in tmp_path.rglob("*.toml"):
        text = re.sub(r"(?m)^tuning_seeds = .*\n", "", file.read_text())
        text = re.sub(r"(target_kls|learning_rates) = \[([^,]*).*?\]", r"\1 = [\2]", text)
        text = re.sub(r"(?m)^(?=target_kls|learning_rates)", "tuning_seeds = 1\n", text, count=1)
        file.write_text(capped(text))
    monkeypatch.chdir(tmp_path)
    failures = []

    def run(page):
        names = {"__name__": "__main__"}
        for kind, text in blocks(page):
            if page != "ground" and (kind, text) in blocks("ground"):  # The ground's own test runs it.
                continue
            words = shlex.split(capped(text), comments=True) if kind != "python" else []
            if kind == "python":
                exec(capped(text), names)
            elif words[0] == "echo":
                subprocess.run(text, shell=True, check=True)
            elif words[0] == "python":
                stages = Path(words[1]).read_text()
                Path(words[1]).write_text(re.sub(r"(\(0\.\d, )\d+", r"\g<1>1", stages))
                monkeypatch.setattr(sys, "argv", words[1:])
                runpy.run_path(words[1], run_name="__main__")
            elif "reasoning-gym:" not in text or find_spec("reasoning_gym"):
                assert words[0] == "stridewise", f"{page}: {text}"
                if words[1] == "audit":  # It needs problems that the tiny model sometimes solves.
                    words = [word.replace("arithmetic", "examples/problems.csv") for word in words]
                code, _, error = cli(*words[1:], *_sizes(words))
                failures.extend([f"{page}: {text}\n{error[-600:]}"] * (code != 0))

    yield run
    assert not failures, "\n".join(failures)


def _sizes(words):
    """Cap the sizes that a command leaves at their defaults."""
    if words[1] == "study":
        has_prefixes = "prefix_column" in Path(words[2]).read_text()  # Its solutions must fit the length limit.
        return ["--set", "workers=1", *["--set", "max_new_tokens=40"] * has_prefixes]
    if words[1] != "train" or "--from" in words or words[2].endswith(".toml"):
        return []
    sizes = {"--steps": 1, "--prompts": 2, "--max-new-tokens": 8}
    return [word for flag, size in sizes.items() if flag not in words for word in (flag, size)]


def test_the_commands_and_scripts_of_the_manual_run(follow):
    words = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    special = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    tiny.save_model(Path("random"), "qwen2", vocab_size=len(words), max_position_embeddings=4096, **special)
    template = tooling.CHATML.replace("<|im_end|>", "<|endoftext|>")
    Qwen2Tokenizer({word: n for n, word in enumerate(words)}, [], chat_template=template).save_pretrained("random")
    problems = Path("examples/problems.csv")  # The model learns to guess 5 or 6, and so is sometimes right.
    problems.write_text(re.sub(r",\d+$", ",5", problems.read_text(), flags=re.MULTILINE))
    guesses = [{"prompt": f"What is {n} times 7?", "response": f"So\n{guess}"} for n in range(2, 13) for guess in "56"]
    taught = stridewise.sft(model="random", data=guesses, out="guessing", steps=30, prompts=8, lr=2e-2).model
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3-0.6B", "Qwen/Qwen3-1.7B"):
        shutil.copytree(taught, name, ignore=shutil.ignore_patterns("stridewise.json"))
    for name, config in tomllib.loads((ROOT / "benchmarks" / "published.toml").read_text()).items():
        if not Path(name).exists():
            AutoConfig.for_model(**config).save_pretrained(name)
    seeing.save_model(Path("HuggingFaceTB/SmolVLM-256M-Instruct"), "idefics3")

    for folder in ("gsm8k", "processbench", "nlvr/test/images"):
        Path(folder).mkdir(parents=True)
    for start, split in ((2, "train"), (20, "test")):
        solved = "Half of {0} is {0}/2=<<{0}/2={1}>>{1}.\nSo {1}+1=<<{1}+1={2}>>{2}.\n#### {2}"
        rows = [(f"Halve {2 * n}, add 1.", solved.format(2 * n, n, n + 1)) for n in range(start, start + 8)]
        write(Path(f"gsm8k/{split}.jsonl"), [{"question": question, "answer": answer} for question, answer in rows])
    labelled = [{"problem": "Halve 4.", "steps": [f"It is {n}."], "label": -1 if n == 2 else 0} for n in (2, 3)]
    Path("processbench/gsm8k.json").write_text(json.dumps(labelled))
    statement = {"sentence": "There is a box.", "identifier": "1-0", "label": "true", "structured_rep": []}
    write(Path("nlvr/test/test.json"), [statement])
    Path("nlvr/test/images/test-1-0-0.png").write_bytes(seeing.noise(0))

    for page in [*FIRST, *(page for page in PAGES if page not in FIRST + APART)]:
        follow(page)
    assert Path("runs/first/report.html").is_file() and Path("runs/exported/model.safetensors").is_file()


@pytest.mark.slow
def test_the_commands_of_the_proving_ground_run(follow, monkeypatch):
    monkeypatch.setattr(build, "WARM_UP_STEPS", 2)
    monkeypatch.setattr(build, "VERIFIER_STEPS", 4)
    monkeypatch.setattr(build, "SIZES", {"train": 26, "validation": 4, "test": 4})
    follow("ground")
    assert len(list(Path("runs").glob("study-*/study.json"))) == 4
