"""Context that an episode's rows repeat is held once, and nothing is lost."""

from itertools import compress

import numpy as np
import pytest
from analysis.report import made

import stridewise
from stridewise.analysis.report.repeats import find_repeats


def sliding_window(rng, turns, window, words):
    """Return a prompt, and an episode whose every later turn sees that and the last `window` exchanges."""

    def text(longest):
        return [f" w{word}" for word in rng.integers(words, size=rng.integers(1, longest))]

    prompt = text(60)
    tokens, mask, contexts, exchanges = [], [], [], []
    for _ in range(turns):
        said = text(30)
        exchanges.append(said + text(30))
        context = prompt + [token for exchange in exchanges[-window:] for token in exchange]
        contexts.append((len(tokens) + len(said), len(tokens) + len(said) + len(context)))
        tokens += said + context
        mask += [True] * len(said) + [False] * len(context)
    return prompt, [*tokens, " end"], [*mask, True], contexts, sum(map(len, exchanges))


@pytest.mark.parametrize("words", [1, 2, 5, 1000])
def test_the_kept_tokens_and_the_repeats_spell_the_episode(words):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        prompt, tokens, mask, contexts, _ = sliding_window(rng, rng.integers(1, 8), rng.integers(1, 4), words)
        kept, repeats = find_repeats(prompt, tokens, contexts)
        spelt = list(compress(tokens, kept))
        history = prompt + spelt
        for repeat in reversed([repeat for row in repeats for repeat in row]):
            spelt[repeat.at : repeat.at] = [token for start, stop in repeat.sources for token in history[start:stop]]
        assert spelt == tokens and kept[mask].all()


def test_a_new_observation_stays_open_though_an_earlier_one_was_the_same():
    prompt, first, second, wall = (list(letter * 20) for letter in "pabw")
    context = prompt + second + wall
    tokens = first + wall + second + context
    kept, _ = find_repeats(prompt, tokens, [(60, 120)])
    assert list(compress(tokens, kept)) == first + wall + second + wall


def test_a_long_episode_takes_the_room_of_its_new_tokens_and_its_indices_follow(tmp_path):
    prompt, tokens, mask, contexts, new = sliding_window(np.random.default_rng(0), turns=100, window=70, words=300)
    last = len(tokens) - 1
    episode = made.row(
        "".join(tokens),
        True,
        mask=mask,
        row_starts=[start for start, _ in contexts],
        cuts=[0, last],
        phrases=[{"pattern": "ending", "start": last, "stop": last + 1}],
        advantage=[0.0] * last + [2.0],
    )
    run = made.run(tmp_path, [[made.group([episode] * 2, prompt=made.ids("".join(prompt)))]])
    sample = made.content(stridewise.report(run.path))["sample"]
    shown = sample["groups"][0]["responses"][1]
    assert len(tokens) > 100_000 and sample["whole"]
    assert len(shown["tokens"]) < 1.05 * new
    place = shown["cuts"][1]
    assert (shown["tokens"][place], shown["advantage"][place], shown["phrases"][0]["start"]) == (" end", 2.0, place)
