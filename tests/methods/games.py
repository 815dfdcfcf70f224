"""A tiny game of three turns, as an environment and as an agent."""

import json
import random
import urllib.request


def payment(word, wanted):
    return 20.0 if word == wanted else float(sum(word.encode()) % 17)


class Game:
    """Each turn wants a word that follows from the seed. The rewards are dense, and lie far outside 0 to 1."""

    def problems(self, held_out):
        return [0, 1, 2]

    def reset(self, problem):
        self.wanted = [str(random.randrange(4)) for _ in range(3)]
        self.turn = 0
        return f"say {self.wanted[0]} ?"

    def step(self, action):
        reward = payment(action, self.wanted[self.turn])
        self.turn += 1
        done = self.turn == 3
        return "so" if done else f"now {self.wanted[self.turn]} ?", reward, done


def ask(endpoint, *texts):
    """The texts are the user's and the assistant's, in alternation."""
    messages = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
    body = json.dumps({"model": endpoint.model, "messages": messages}).encode()
    headers = {"Authorization": f"Bearer {endpoint.api_key}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{endpoint.base_url}/chat/completions", body, headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)["choices"][0]["message"]["content"] or ""


def agent(row, endpoint):
    """The second call extends the first, and the third has only a summary, so an episode has two rows."""
    first = ask(endpoint, row["question"])
    second = ask(endpoint, row["question"], first, "and ?")
    third = ask(endpoint, f"so {len(second) % 4} ?")
    rewards = [payment(said, row["answer"]) for said in (first, second, third)]
    return {"reward": sum(rewards), "turn_rewards": rewards}


def score(completions, **_):
    return [payment(str(completion), "1") for completion in completions]
