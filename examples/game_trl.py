"""Train a model to open a lock through a tool. The arguments are a model and an output folder."""

import random
import sys

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

model, out = sys.argv[1:]
task = [{"role": "user", "content": "Open the lock by trying codes. "}]
data = Dataset.from_list([{"prompt": task, "digits": digits, "tries": 2 * digits} for digits in (2, 3, 4, 5)])


class Lock:
    def reset(self, digits, tries, **kwargs):
        self.code = "".join(random.choices("123", k=digits))
        self.tries_left = tries
        self.best = 0.0
        self.won = False
        return f"Its code has {digits} digits from 1 to 3, and you have {tries} tries."

    def try_code(self, code: str) -> str:
        """Try a code, and learn how many of its digits are in their places.

        Args:
            code: The digits, with nothing between them.
        """
        if self.won or not self.tries_left:
            raise ValueError("The game is over.")
        self.tries_left -= 1
        in_place = sum(tried == true for tried, true in zip(code, self.code, strict=False))
        self.best = max(self.best, in_place / len(self.code))
        self.won = code == self.code
        return "The lock opens." if self.won else f"In place: {in_place}. Tries left: {self.tries_left}."

    def get_reward(self):
        return float(self.won)


def closeness(environments, **kwargs):
    return [lock.best for lock in environments]


size = {"max_steps": 2, "per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 256}
config = GRPOConfig(out, learning_rate=1e-5, bf16=False, **size)
GRPOTrainer(model, closeness, config, data, environment_factory=Lock).train()
