"""Print the results of experiment.py as Markdown. Only seeds on which every credit has ended count."""

import numpy as np
from experiment import CREDITS, SEEDS, results
from scipy import stats

MEASURES = ("agreement", "forecast")
RESAMPLES = 5000


def accuracies(ground):
    """Return the held-out accuracies, as [credits, seeds]."""
    found = {(run["credit"], run["seed"]): run["accuracy"] for run in results("run") if run["ground"] == ground}
    seeds = [seed for seed in SEEDS if all((name, seed) in found for name in CREDITS)]
    return np.array([[found[name, seed] for seed in seeds] for name in CREDITS])


def pearson(first, second):
    return np.corrcoef(first, second)[0, 1] if np.ptp(first) and np.ptp(second) else 0.0


def with_interval(statistic):
    """`statistic` is a function of the places of some credits. The interval is from resampling those."""
    every = np.arange(len(CREDITS))
    resampled = [statistic(places) for places in np.random.default_rng(0).choice(every, (RESAMPLES, len(every)))]
    low, high = np.percentile(resampled, [2.5, 97.5])
    return f"{statistic(every):.2f} ({low:.2f} to {high:.2f})"


def cell(estimate, scale, digits):
    value, low, high = (f"{scale * number:.{digits}f}" for number in (estimate["value"], *estimate["interval"]))
    return f"{value} ({low} to {high})"


def print_ground(audit):
    trained = accuracies(audit["ground"])
    outcome = trained.mean(axis=1)
    order = np.argsort(-outcome)
    print(f"\n## The {audit['ground']} ground\n")
    print(f"Every credit has trained on {trained.shape[1]} of the {len(SEEDS)} planned seeds.\n")
    print("| Credit | Agreement | Forecast, points | Accuracy after training, % | Each seed |\n|---|---|---|---|---|")
    for place in order:
        name = list(CREDITS)[place]
        cells = [cell(audit["agreement"][name], 1, 2), cell(audit["forecast"][name], 100, 1)]
        seeds = ", ".join(f"{100 * accuracy:.0f}" for accuracy in trained[place])
        print(f"| {name} | {' | '.join(cells)} | {100 * outcome[place]:.1f} | {seeds} |")
    print(f"| The ceiling | {audit['ceiling']['value']:.2f} | | | |")

    agreement, forecast = (np.array([audit[measure][name]["value"] for name in CREDITS]) for measure in MEASURES)
    best = order[:7]
    print("\n| Correlation with the accuracy | Pearson | Spearman | Pearson, over the 7 that trained best |")
    print("|---|---|---|---|")
    for measure, values in zip(MEASURES, (agreement, forecast), strict=True):
        overall = with_interval(lambda places, values=values: pearson(values[places], outcome[places]))
        ranked = stats.spearmanr(values, outcome).statistic
        print(f"| {measure} | {overall} | {ranked:.2f} | {pearson(values[best], outcome[best]):.2f} |")
    lead = with_interval(lambda at: pearson(forecast[at], outcome[at]) - pearson(agreement[at], outcome[at]))
    print(f"| forecast minus agreement | {lead} | | |")
    return pearson(forecast, outcome) > pearson(agreement, outcome)


if __name__ == "__main__":
    print("# The agreement and the forecast against training\n")
    print("[`experiment.py`](experiment.py) has the plan, and `summary.py` writes this page. Intervals are 95%.")
    print("Those of the correlations are from resampling the credits.")
    wins = [print_ground(audit) for audit in results("audit")]
    assert len(wins) == 2, "The rule needs the audits of both grounds."
    verdict = "beats" if all(wins) else "does not beat"
    print(f"\nBy the rule of the plan, the forecast {verdict} the agreement.")
