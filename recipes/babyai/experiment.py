"""grpo, stride-ngram and plain self-training from one warmed-up model, with equally many episodes and updates.

After the warm-up in sft.toml: python recipes/babyai/experiment.py. The same command again resumes.
"""

import tomllib
from pathlib import Path

import numpy as np

import stridewise
from stridewise.analysis.differences import difference
from stridewise.analysis.evaluation import Answered
from stridewise.runs.folder import EvalFolder
from stridewise.utils import files

HERE, OUT = Path(__file__).parent, Path("runs/babyai-experiment")
RECIPE = HERE / "train.toml"
BASE = tomllib.loads(RECIPE.read_text())
SEEDS, ROUNDS = range(3), 4
WINS_IN_A_BATCH = 20
"""About as many as a step of RL has."""


def self_trained(seed: int, out: Path) -> Path:
    """Each round samples episodes from the latest model, and imitates those that were won."""
    model, steps = Path(BASE["model"]), BASE["steps"] // ROUNDS
    learning = {name: BASE[name] for name in ("lr", "warmup_steps")}
    for number in range(ROUNDS):
        shared = {"model": model, "steps": steps, "seed": seed * ROUNDS + number}
        played = stridewise.train(RECIPE, out=out / f"play-{number}", method=f"{HERE}/sampling.py:only", **shared)
        model = stridewise.sft(
            out=out / f"sft-{number}", data=played.folder, prompts=WINS_IN_A_BATCH, settings=learning, **shared
        ).model
    return model


def held_out(model: Path, seed: int, out: Path) -> list[Answered]:
    settings = {name: BASE[name] for name in ("data", "max_turns", "max_new_tokens", "cache_gb")}
    stridewise.evaluate(model=model, samples=2, seed=seed, settings=settings, out=out)
    return [Answered.restored(line) for line in files.read_lines(EvalFolder(out).responses(0))]


def main() -> None:
    arms: dict[str, list[list[Answered]]] = {"warm-up": [], "self-training": [], "grpo": [], "stride-ngram": []}
    for seed in SEEDS:
        for arm, evaluations in arms.items():
            out = OUT / arm / f"seed-{seed}"
            if arm == "warm-up":
                model = Path(BASE["model"])
            elif arm == "self-training":
                model = self_trained(seed, out)
            else:
                model = stridewise.train(RECIPE, out=out, method=arm, seed=seed).model
            evaluations.append(held_out(model, seed, OUT / arm / f"eval-{seed}"))

    wins = {arm: np.array([[p.pass_at(1) for p in seed] for seed in seeds]) for arm, seeds in arms.items()}
    for arm, table in wins.items():
        turns = np.mean([reply.turns for seed in arms[arm] for problem in seed for reply in problem.responses])
        print(f"{arm}: success {table.mean():.3f}, by seed {table.mean(axis=1).round(3)}, {turns:.1f} turns")
        for other in list(wins)[: list(wins).index(arm)]:
            gain = difference(wins[other], table)
            print(f"    less {other}: {gain.mean:+.3f} ({gain.interval[0]:+.3f} to {gain.interval[1]:+.3f})")


if __name__ == "__main__":
    main()
