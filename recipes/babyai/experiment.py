"""Compare grpo, stride-ngram and plain self-training from one warmed-up model, at equal episodes and updates.

After the warm-up in sft.toml: python recipes/babyai/experiment.py. The same command again resumes.
"""

import tomllib
from pathlib import Path
from statistics import fmean

import stridewise

HERE, OUT = Path(__file__).parent, Path("runs/babyai-experiment")
RECIPE, EVALS = HERE / "train.toml", OUT / "evals"
BASE = tomllib.loads(RECIPE.read_text())
SEEDS, ROUNDS = range(3), 4
WINS_IN_A_BATCH = 20
"""A step of RL has about this many won episodes."""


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


def held_out(model: Path, seed: int, out: Path) -> stridewise.Evaluation:
    settings = {name: BASE[name] for name in ("data", "max_turns", "max_new_tokens", "cache_gb")}
    [result] = stridewise.evaluate(model=model, samples=2, seed=seed, settings=settings, out=out)
    return result


def main() -> None:
    arms: dict[str, list[stridewise.Evaluation]] = {"warm-up": [], "self-training": [], "grpo": [], "stride-ngram": []}
    for seed in SEEDS:
        for arm, evaluations in arms.items():
            out = OUT / arm / f"seed-{seed}"
            if arm == "warm-up":
                model = Path(BASE["model"])
            elif arm == "self-training":
                model = self_trained(seed, out)
            else:
                model = stridewise.train(RECIPE, out=out, method=arm, seed=seed).model
            evaluations.append(held_out(model, seed, EVALS / arm / f"seed-{seed}"))

    for place, (arm, results) in enumerate(arms.items()):
        success, turns = [r.accuracy for r in results], fmean(r.turns for r in results)
        print(f"{arm}: success {fmean(success):.3f}, by seed {[round(s, 3) for s in success]}, {turns:.1f} turns")
        for other in list(arms)[:place]:
            gain = stridewise.compare(EVALS / other, EVALS / arm).equal_steps[1].accuracy_difference
            print(f"    minus {other}: {gain.mean:+.3f} ({gain.interval[0]:+.3f} to {gain.interval[1]:+.3f})")


if __name__ == "__main__":
    main()
