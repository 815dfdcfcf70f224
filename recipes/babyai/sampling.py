"""A credit with which `train` only collects episodes."""


def only(group):
    return [0.0] * len(group)
