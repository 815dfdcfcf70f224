"""Pattern libraries, and the automaton against plain matching."""

import re
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import tiny

from stridewise.core.rollouts import Phrase
from stridewise.engine.model.token_bytes import token_bytes
from stridewise.methods.built_in_phrases import BUILT_IN
from stridewise.methods.ctrl_r.automaton import compile_library
from stridewise.methods.phrase_files import PatternSettings, read_library
from stridewise.methods.phrases import PhraseFinder
from stridewise.utils.errors import InputError


def library_of(sources):
    return read_library(PatternSettings(patterns=sources))


def both_say(library, pieces, sentence_start=False):
    """Whether the first pattern is held, by the automaton and by the finder."""
    automaton = compile_library(library, pieces, frozenset(), sentence_start)
    state = automaton.starts[0]
    for token in range(len(pieces)):
        state = automaton.after(state, token)
    finder = PhraseFinder(library, SimpleNamespace(token_bytes=pieces, stop_ids=frozenset()))
    return bool(automaton.complete[state]), bool(finder.find(tiny.rollout(range(len(pieces)))))


def split_anywhere(text, rng):
    data = text.encode()
    cuts = sorted(rng.sample(range(1, len(data)), rng.randrange(len(data))))
    return [data[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(data)], strict=True)]


@pytest.mark.parametrize(
    ("phrase", "text", "held"),
    [
        ("let me check", "So, LET me\n  Check.", True),
        ("let me check", "let let me check", True),
        ("let me check", "outlet me check", False),
        ("let me check", "let me checks", False),
        ("wait", "await waiter wait2", False),
        ("wait", "éwait waité", False),
        ("wait", "hm—wait…", True),
        ("wait", "**Wait**", True),
        ("let's see", "Let’s see", True),
        ("vérifions", "VÉRIFIONS donc", True),
        ("проверим", "Проверим это", True),
        ("проверим", "перепроверим", False),
        ("验证", "我们来验证一下", True),
        ("a a b", "a a a b", True),
        ("wait!", "wait!x", True),
        ("(a+b)*", "so (a+b)*2", True),
    ],
)
def test_a_phrase_matches_however_it_is_cased_or_split(phrase, text, held):
    rng = Random(0)
    for _ in range(12):
        assert both_say({"p": (phrase,)}, split_anywhere(text, rng)) == (held, held)


def test_random_texts_match_as_a_plain_search_for_words_does():
    rng, found = Random(1), 0
    for _ in range(300):
        phrases = [" ".join(rng.choices(["a", "ab", "é", "ba"], k=rng.randint(1, 3))) for _ in range(2)]
        text = "".join(rng.choices(["a", "A", "b", " ", " ", " ", "\n", "É", ".", "—"], k=rng.randint(2, 14)))
        plain = any(re.search(rf"\b{phrase}\b", " ".join(text.lower().split())) for phrase in phrases)
        assert both_say({"p": tuple(phrases)}, split_anywhere(text, rng)) == (plain, plain), (phrases, text)
        found += plain
    assert 20 < found < 280


def test_a_phrase_that_must_open_a_sentence_matches_as_a_plain_expression_does():
    marks = r"""["'()*_#>-]"""
    opening = re.compile(rf"(^|\n|[\u3002\uff1f]|[.!?]{marks}*\s)({marks}|\s)*(a|b\s+a)(?![ab3é])")
    rng, found = Random(2), []
    for _ in range(400):
        text = "b" * rng.randrange(2) + "".join(
            rng.choices("aaab3é    ..?\n,*)\u3002\uff1f\uff0c", k=rng.randint(2, 12))
        )
        found.append(both_say({"p": ("a", "b a")}, split_anywhere(text, rng), sentence_start=True))
        assert found[-1][0] == bool(opening.search(text)), text
    assert min(found.count((True, True)), found.count((False, True))) > 50


def test_phrases_are_spans_of_the_policys_own_tokens():
    tokenizer = SimpleNamespace(token_bytes=[b"So", b" ver", b"ify", b".", b"</s>"], stop_ids=frozenset({4}))
    finder = PhraseFinder(BUILT_IN, tokenizer)
    assert finder.find(tiny.rollout([0, 1, 2, 4])) == (Phrase("verification", 1, 3),)
    assert finder.find(tiny.rollout([0, 1, 2, 3], mask=[1, 1, 0, 1])) == ()


@pytest.mark.parametrize("kind", ["byte-level", "byte fallback"])
def test_pieces_join_to_the_text_where_characters_span_tokens(kind):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    if kind == "byte-level":
        names = [*pre_tokenizers.ByteLevel.alphabet(), "Ġa"]
        core = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, [("Ġ", "a")]))
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=True), decoders.ByteLevel()
    else:
        names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "1", "▁a"]
        core = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, [("▁", "a")], byte_fallback=True))
        core.pre_tokenizer = pre_tokenizers.Metaspace()
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        core.decoder = decoders.Sequence(steps)
    tokenizer, text = PreTrainedTokenizerFast(tokenizer_object=core), "a é 验🙂\n a"
    pieces = token_bytes(tokenizer, len(names) + 3)
    assert b"".join(pieces[token] for token in tokenizer.encode(text)).decode() == f" {text}"
    assert pieces[-3:] == [b""] * 3


@pytest.mark.parametrize(
    "text",
    ['check = ["so  and", "now"]', '[patterns]\ncheck = ["so and", "now"]', '[check]\nphrases = ["so and", "now"]'],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_library_is_read_as_people_save_it(tmp_path, text, encoding):
    (tmp_path / "own.toml").write_text(text, encoding=encoding, newline="\r\n")
    assert library_of([str(tmp_path / "own.toml"), "Working-Backwards, induction"]) == {
        "check": ("so and", "now"),
        **{name: BUILT_IN[name] for name in ("working backwards", "induction")},
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "own.toml is empty"),
        ("[patterns]", "own.toml is empty"),
        ("check = []", "'check' is empty"),
        ('check = ["now", " "]', "'check' is empty, or has an empty phrase"),
        ("check = [1]", "'check' is not a list of phrases"),
        (f"check = {[f'word {n}' for n in range(900)]}", "Leave phrases out"),
    ],
)
def test_a_bad_library_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "own.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        library_of([str(tmp_path / "own.toml")])


def test_an_empty_or_misspelt_setting_is_refused():
    for sources, message in (([], "library is empty"), ([""], "library is empty"), (["verifcation"], "'verification'")):
        with pytest.raises(InputError, match=message):
            library_of(sources)


def test_a_large_vocabulary_has_few_classes():
    rng = np.random.default_rng(0)
    pieces = [b" " * (n % 2) + bytes(rng.integers(97, 123, n % 9 + 1, np.uint8)) for n in range(20_000)]
    assert compile_library(BUILT_IN, pieces, frozenset({0})).moves.shape[1] < 2000
