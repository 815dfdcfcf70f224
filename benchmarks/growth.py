"""How a run's time and memory grow: at ten times the problems or the group size, and over 500 steps.

The model is a random Llama of 4M weights, whose responses end at random. Every group is trained. Memory is resident.

    python benchmarks/growth.py
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

WORDS = 64
BATCHES, LONG_RUN = ((4, 8), (40, 8), (4, 80)), 500


def save_model(folder):
    set_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, num_key_value_heads=2, **sizes)).save_pretrained(folder)
    core = Tokenizer(models.WordLevel({str(number): number for number in range(WORDS)}, "0"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)


def run(folder, prompts, group_size, steps):
    """The metrics, and the most memory that was seen while each step ran."""
    out = folder / f"{prompts}-{group_size}-{steps}"
    flags = f"--prompts {prompts} --group-size {group_size} --steps {steps} --max-new-tokens 96 --keep-uniform".split()
    flags += ["--data", "arithmetic", "--method", "stride-ngram", "--reward", f"{Path(__file__).parent}/step.py:coin"]
    command = [sys.executable, "-m", "stridewise", "train", "--model", folder / "model", "--out", out, *flags]
    process, peaks = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), [0] * (steps + 1)
    while process.poll() is None:
        done = len(list(out.glob("rollouts/step-*")))
        peaks[done] = max(peaks[done], process.memory_info().rss / 2**20)
        time.sleep(0.1)
    assert process.returncode == 0, command
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()], peaks[:steps]


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_model(folder / "model")
        for prompts, group_size in BATCHES:
            (_, *steps), peaks = run(folder, prompts, group_size, 4)
            tokens, seconds = (sum(step[key] for step in steps) / len(steps) for key in ("trained_tokens", "seconds"))
            print(
                f"{prompts:2} x {group_size:2}  {tokens:6,.0f} tokens  {seconds:5.2f} s  {max(peaks):5.0f} MiB",
                flush=True,
            )
        _, peaks = run(folder, 2, 4, LONG_RUN)
        print("MiB in each hundred steps:", *(f"{max(peaks[n : n + 100]):.0f}" for n in range(0, LONG_RUN, 100)))


if __name__ == "__main__":
    main()
