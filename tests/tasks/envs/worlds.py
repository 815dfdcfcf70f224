"""Environments as a user would write them, sound and broken."""

import os
import random
import subprocess
import sys
import time


class Say:
    """For the tiny model: say the number within three turns. Its replies hold words that no prompt has."""

    def problems(self, held_out):
        return [2, 3] if held_out else [0, 1]

    def reset(self, number):
        print("an environment may print")
        self.number = str(number)
        return f"say {number} ?"

    def step(self, action):
        won = self.number in action.split()
        return "so and so now", int(won), won

    def expert(self):
        self.asked = not getattr(self, "asked", False)
        return "now" if self.asked else self.number


class Moody:
    """Goes wrong in the way that its problem names. A sound episode is won in two turns."""

    def problems(self, held_out):
        kinds = ["hang", "die", "raise"]
        return ["sound", *kinds, *(f"{kind} at reset" for kind in kinds), "nan", "long", "sound"]

    def reset(self, mood):
        self.mood, self.turns = mood, 0
        self._misbehave(" at reset")
        return "say 1 ? " * (2000 if mood == "long" else 1)

    def step(self, action):
        self._misbehave("")
        self.turns += 1
        return "now", float("nan") if self.mood == "nan" else 0.5, self.turns == 2

    def _misbehave(self, when):
        if self.mood == "hang" + when:
            subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(99)", os.environ.get("MARK", "")])
            time.sleep(99)
        if self.mood == "die" + when:
            os._exit(1)
        if self.mood == "raise" + when:
            raise KeyError("no such door")


class Flaky(Say):
    """Problem 1 never begins, and the first episode of all to take a step dies."""

    def reset(self, number):
        assert number != 1
        return super().reset(number)

    def step(self, action):
        try:
            os.mkdir(os.environ["MARK"])  # noqa: PTH102
        except FileExistsError:
            return super().step(action)
        os._exit(1)


class Echo:
    def problems(self, held_out):
        return range(3)

    def reset(self, problem):
        return f"dice {random.random()}"

    def step(self, action):
        return f"heard {action!r}", 0.25, False


class Unsteady(Say):
    """No two episodes begin alike."""

    def reset(self, number):
        return f"{super().reset(number)} {' '.join(f'{os.getpid():b}')}"


class Broken(Echo):
    def problems(self, held_out):
        return range(40)

    def step(self, action):
        return "only an observation"


class Stepless:
    problems, reset = Echo.problems, Echo.reset


class Coins:
    """Pays what each action says, and ends at `stop`. Its dice and its count of steps show in what it says."""

    def problems(self, held_out):
        return [int(held_out)]

    def reset(self, problem):
        self.steps = 0
        return f"dice {random.random()}"

    def step(self, action):
        self.steps += 1
        amount, _, word = action.partition(" ")
        self.note(word)
        return f"step {self.steps}, dice {random.random()}", float(amount), word != ""

    def note(self, word):
        pass


class Judged(Coins):
    def note(self, word):
        self.won = word == "win"


class Saved(Coins):
    """Writes a line for each step that it really takes."""

    def note(self, word):
        with open(os.environ["MARK"], "a") as file:  # noqa: PTH123
            file.write("step\n")

    def snapshot(self):
        return self.steps

    def restore(self, state):
        self.steps = state
