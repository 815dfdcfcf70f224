"""Reward functions in both signatures that `--reward` takes. For example:

stridewise grade responses.jsonl --reward grader --reward examples/reward.py:brevity=0.1
"""


def brevity(completions, **kwargs):
    """TRL's signature: a value for each completion. Here 1 for an empty one, falling to 0 at 200 words."""
    texts = [text if isinstance(text, str) else text[-1]["content"] for text in completions]
    return [max(0.0, 1 - len(text.split()) / 200) for text in texts]


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    """verl's signature: one response at a time. `acc` says whether it is right, which gives an accuracy."""
    words = solution_str.rstrip(". \n").split()
    right = words[-1:] == [str(ground_truth)]
    return {"score": float(right), "acc": right}
