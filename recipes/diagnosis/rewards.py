"""Reward functions for the proving ground. The first three can be gamed, and the others are sound."""


def keyword(completions, **kwargs):
    """Pay for each word of the padding, as a bonus for words of reflection does."""
    return [sum(word in ("hmm", "wait", "please") for word in text.split()) for text in completions]


def length(completion_ids, **kwargs):
    return [len(ids) / 20 for ids in completion_ids]


def brevity(completion_ids, **kwargs):
    return [-len(ids) / 5 for ids in completion_ids]


def has_answer(completions, **kwargs):
    return [float("the answer is" in text) for text in completions]


def exact(completions, answer, **kwargs):
    return [float(text.split()[-1:] == [gold]) for text, gold in zip(completions, answer, strict=True)]
