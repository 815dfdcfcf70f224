"""With this credit, `train` only collects episodes."""


def only(group):
    return [0.0] * len(group)
