"""An environment of your own.

Try: stridewise train --model MODEL --data examples/world.py:Guess --out runs/guess
"""

import re


class Guess:
    """Find a number from 1 to 30 in five guesses."""

    def problems(self, held_out):
        return [secret for secret in range(1, 31) if (secret % 5 == 0) == held_out]

    def reset(self, secret):
        self.secret, self.low, self.high, self.left = secret, 1, 30, 5
        return "I think of a number from 1 to 30. Guess it. Answer with one number."

    def step(self, action):
        self.left -= 1
        found = re.search(r"\d{1,9}", action)
        if not found:
            return "That is no number.", 0, self.left == 0
        guess = int(found[0])
        if guess < self.secret:
            self.low = max(self.low, guess + 1)
            return "Higher.", 0, self.left == 0
        if guess > self.secret:
            self.high = min(self.high, guess - 1)
            return "Lower.", 0, self.left == 0
        return "Right.", 1, True

    def expert(self):
        """Only `sft` needs this."""
        return str((self.low + self.high) // 2)
