"""Run ALFWorld's games on TextWorld. Only an environment's own processes import this."""

from collections import Counter
from collections.abc import Iterable

from stridewise.tasks.envs.actions import command_in
from stridewise.utils.errors import import_extra

import_extra("fast_downward", "alfworld", "ALFWorld")
pddl = import_extra("textworld.envs.pddl", "alfworld", "ALFWorld")

RULES = "Do a task in a household. In each turn, answer with one of the actions that you can take, and nothing else."


class ALFWorld:
    def __init__(self) -> None:
        self._game = pddl.PddlEnv()
        self._file: str | None = None

    def reset(self, file: str) -> str:
        if file != self._file:
            self._game.load(file)
            self._file = file
            things = self._game._entity_infos  # ALFWorld's own wrapper renames them here too
            for raw, name in plain_names(things).items():
                things[raw].name = name
        state = self._game.reset()
        self.won = False
        scene = state.feedback.partition("=-")[2] or state.feedback
        return f"{RULES}\n\n{_observation(scene, state.admissible_commands)}"

    def step(self, turn: str) -> tuple[str, float, bool]:
        state, score, done = self._game.step(command_in(turn))
        self.won = bool(score >= 1)
        return _observation(state.feedback, state.admissible_commands), score, done


def plain_names(raw_names: Iterable[str]) -> dict[str, str]:
    """`desk_bar__minus_01_dot_5...` becomes `desk 1`. As in ALFWorld, a kind's numbers count down in sorted order."""
    names, counts = {}, Counter[str]()
    for raw in sorted(raw_names, reverse=True):
        kind, bar, _ = raw.partition("_bar_")
        kind += "basin" if bar and "basin" in raw else ""
        counts[kind] += 1
        names[raw] = f"{kind} {counts[kind]}" if bar else raw
    return names


def _observation(feedback: str, commands: Iterable[str]) -> str:
    return f"{feedback.strip()}\nYou can: {', '.join(commands)}."
