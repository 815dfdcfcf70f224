"""Audit the credits by turn, then train shape and vineppo beside grpo, at equal steps and at equal sampled tokens.

After the warm-up in sft.toml: python recipes/babyai/by_turn.py. The same command again resumes the runs.
The budget is small enough for one core: 8 steps, and 2 continuations where the defaults are 8 and 9.
"""

import json
import tomllib
from pathlib import Path
from statistics import fmean

import stridewise

HERE = Path(__file__).parent
RECIPE = HERE / "train.toml"
BASE = tomllib.loads(RECIPE.read_text())
OUT = Path("runs/babyai-by-turn")
EVALS = OUT / "evals"

SEEDS = range(3)
STEPS = 8
HELD_OUT_LEVELS = 250
BY_TURN = {"shape": {"shape.probes": 2}, "vineppo": {"vineppo.continuations": 2}}
AUDITED = ["vineppo,vineppo.continuations=2", "shape,shape.probes=2", "mrt,shape.probes=2", "stride-ngram", "het"]
LONGER_GRPO = "grpo-equal-tokens"


def audit() -> None:
    result = stridewise.audit(RECIPE, methods=AUDITED, forecast=False, limit=64, group_size=2, continuations=4)
    print(f"{result.responses} episodes, {result.steps} turns; reliability {result.reliability}")
    for name, agreement in result.agreement.items():
        print(f"{name}: {agreement}; over the control {result.over_control.get(name)}", flush=True)


def metrics(arm: str, seed: int) -> list[dict]:
    lines = (OUT / arm / f"seed-{seed}" / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def sampled_tokens(arm: str, seed: int) -> int:
    return sum(line["sampled_tokens"] for line in metrics(arm, seed))


def trained(arm: str, seed: int) -> Path:
    """The longer grpo run samples as many tokens as the costlier of the two methods."""
    out = OUT / arm / f"seed-{seed}"
    if arm == LONGER_GRPO:
        budget = max(sampled_tokens(method, seed) for method in BY_TURN)
        return stridewise.train(RECIPE, out=out, seed=seed, steps=1000, settings={"max_sampled_tokens": budget}).model
    return stridewise.train(RECIPE, out=out, seed=seed, steps=STEPS, method=arm, settings=BY_TURN.get(arm)).model


def held_out(model: Path, arm: str, seed: int) -> float:
    settings = {name: BASE[name] for name in ("data", "max_turns", "max_new_tokens", "cache_gb")}
    out = EVALS / arm / f"seed-{seed}"
    [result] = stridewise.evaluate(model=model, samples=1, limit=HELD_OUT_LEVELS, seed=seed, settings=settings, out=out)
    return result.accuracy


def main() -> None:
    audit()
    success: dict[str, list[float]] = {arm: [] for arm in ("warm-up", "grpo", *BY_TURN, LONGER_GRPO)}
    for seed in SEEDS:
        for arm, by_seed in success.items():
            model = Path(BASE["model"]) if arm == "warm-up" else trained(arm, seed)
            by_seed.append(held_out(model, arm, seed))

    for arm, by_seed in success.items():
        print(f"{arm}: success {fmean(by_seed):.3f}, by seed {by_seed}")
        if arm == "warm-up":
            continue
        steps = [len(metrics(arm, seed)) for seed in SEEDS]
        print(f"    steps {steps}, sampled tokens {[sampled_tokens(arm, seed) for seed in SEEDS]}")
        for other in ("warm-up", "grpo", LONGER_GRPO) if arm in BY_TURN else ("warm-up",):
            gain = stridewise.compare(EVALS / other, EVALS / arm).equal_steps[1].accuracy_difference
            print(f"    minus {other}: {gain.mean:+.3f} ({gain.interval[0]:+.3f} to {gain.interval[1]:+.3f})")


if __name__ == "__main__":
    main()
