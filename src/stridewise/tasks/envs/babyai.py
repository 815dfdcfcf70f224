"""Run BabyAI's levels on minigrid, with a text view. Only an environment's own processes import this."""

import contextlib
import io
import os
from typing import Any

from stridewise.tasks.envs.actions import command_in
from stridewise.utils.errors import InputError, import_extra, suggest

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
constants = import_extra("minigrid.core.constants", "babyai", "BabyAI")
bots = import_extra("minigrid.utils.baby_ai_bot", "babyai", "BabyAI")
gymnasium = import_extra("gymnasium", "babyai", "BabyAI")

ACTIONS = ("turn left", "turn right", "go forward", "pick up", "drop", "toggle", "done")
"""The actions in minigrid's order. The last does nothing, and only the bot knows of it."""
RULES = f"You are in a grid of rooms. Answer with one action: {', '.join(ACTIONS[:-1])}."
INVALID = "That is no action."
LEVELS = {name.split("-")[1]: name for name in sorted(gymnasium.registry) if name.startswith("BabyAI-")}
DOORS = {number: state for state, number in constants.STATE_TO_IDX.items()}


class BabyAI:
    def __init__(self, *levels: str) -> None:
        for level in levels:
            if level not in LEVELS:
                spelt = {name.lower(): name for name in LEVELS}
                hint = suggest(level, [spelt[level.lower()]] if level.lower() in spelt else LEVELS)
                raise InputError(f"BabyAI has no level '{level}'. {hint}")

    def reset(self, problem: tuple[str, int]) -> str:
        """Start a new instance, since some levels remember their last mission."""
        level, seed = problem
        with contextlib.redirect_stdout(io.StringIO()):  # it prints each mission that it rejects
            self._level = gymnasium.make(LEVELS[level], disable_env_checker=True).unwrapped
            self._level.reset(seed=seed)
        self._bot: Any = None
        self.won = False
        self._view = view(self._level.gen_obs()["image"])
        return f"{RULES}\nYour mission: {self._level.mission}.\n{self._view}"

    def step(self, turn: str) -> tuple[str, float, bool]:
        if (action := command_in(turn)) not in ACTIONS:
            return f"{INVALID} {self._view}", 0.0, False
        seen, reward, ended, out_of_steps, _ = self._level.step(ACTIONS.index(action))
        self._view = view(seen["image"])
        self.won = bool(reward > 0)
        return self._view, float(self.won), ended or out_of_steps

    def snapshot(self) -> tuple[Any, str]:
        return self._level, self._view

    def restore(self, state: tuple[Any, str]) -> None:
        self._level, self._view = state

    def expert(self) -> str:
        self._bot = self._bot or bots.BabyAIBot(self._level)
        return ACTIONS[self._bot.replan()]


def view(image: Any) -> str:
    """Describe minigrid's 7 by 7 view, nearest things first. The agent is in the middle of its last row, facing up."""
    cells, middle, last = image.tolist(), len(image) // 2, len(image) - 1
    things, carried = [], ""
    for x, column in enumerate(cells):
        for y, (kind, colour, state) in enumerate(column):
            ahead, right = last - y, x - middle
            kind = constants.IDX_TO_OBJECT[kind]
            if kind in ("unseen", "empty") or (kind == "wall" and right):
                continue
            name = kind if kind == "wall" else f"{constants.IDX_TO_COLOR[colour]} {kind}"
            name = f"{DOORS[state]} {name}" if kind == "door" else name
            if ahead or right:
                things.append((ahead + abs(right), right, name, _place(ahead, right)))
            else:
                carried = f" You carry: {name}."
    walls = sorted(thing for thing in things if thing[2] == "wall")
    seen = [*sorted(thing for thing in things if thing[2] != "wall"), *walls[:1]]
    return f"You see: {', '.join(f'{name} {place}' for _, _, name, place in seen) or 'nothing'}.{carried}"


def _place(ahead: int, right: int) -> str:
    parts = [f"{ahead} ahead"] * (ahead > 0) + [f"{abs(right)} {'right' if right > 0 else 'left'}"] * (right != 0)
    return " ".join(parts)
