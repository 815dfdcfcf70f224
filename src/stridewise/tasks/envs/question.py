"""A graded question is an environment of one turn, which ends in a verdict."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache

from stridewise.core.arrays import Tokens
from stridewise.core.env import Attempt, Env, Reply
from stridewise.core.problems import Message, Problem, TurnExtras
from stridewise.core.protocols import Tokenizer
from stridewise.tasks.data.conversations import prompt_extras, with_system_prompt, with_tool_roles
from stridewise.tasks.data.fields import Unusable
from stridewise.tasks.graders.manager import Completion, RewardManager
from stridewise.utils.errors import InputError

_PLAIN_ROLES = {"system", "user", "assistant"}


@dataclass(frozen=True)
class QuestionEnv(Env):
    tokenizer: Tokenizer
    reward_manager: RewardManager
    system_prompt: str | None = None

    def prompt(self, problem: Problem) -> Tokens:
        try:
            messages, extras = self._conversation(problem)
            return self.tokenizer.render(messages, problem.images, extras)
        except (InputError, Unusable) as error:
            raise InputError(f"{problem.id}: {_reason(problem, error)}") from None

    def prompt_faults(self, problems: Sequence[Problem]) -> list[tuple[Problem, str]]:
        """Return the problems whose prompts cannot reach the model whole, each with the reason.

        A fault that every prompt would have, such as a system prompt that the template skips, is raised.
        """
        if fault := self._prompt_fault(_stand_in(("user",))):
            raise InputError(f"No prompt can be made: {fault}")
        return [(problem, fault) for problem in problems if (fault := self._prompt_fault(problem))]

    def respond(self, attempts: Sequence[Attempt]) -> Sequence[Reply | Future[Reply]]:
        completions = []
        for attempt in attempts:
            problem, rollout, state = attempt.problem, attempt.rollout, attempt.episode.trainer_state
            thinking = opens_reasoning(self.tokenizer, attempt.prompt, problem.prefill)
            completions.append(Completion(problem, rollout.text, rollout.cut_off, thinking, rollout.tokens, state))
        return self.reward_manager.judge(completions)

    def longer_than(self, problems: Sequence[Problem], limit: int) -> list[tuple[Problem, int]]:
        """Return the problems whose prompts have more than `limit` tokens, each with its length.

        A token is at least a byte, so most prompts of plain text need not be tokenized.
        """
        usual_extras = self._extras(_stand_in(("user",)))

        @cache
        def template_length(roles: tuple[str, ...]) -> int:
            return len(self.prompt(_stand_in(roles))) + 8 * len(roles)

        def surely_fits(problem: Problem) -> bool:
            roles = tuple(message.role for message in problem.messages)
            if problem.images or not _PLAIN_ROLES.issuperset(roles) or self._extras(problem) != usual_extras:
                return False
            text_bytes = sum(len(message.content.encode(errors="replace")) for message in problem.messages)
            return template_length(roles) + text_bytes <= limit

        lengths = ((problem, len(self.prompt(problem))) for problem in problems if not surely_fits(problem))
        return [(problem, length) for problem, length in lengths if length > limit]

    def _extras(self, problem: Problem) -> TurnExtras:
        return prompt_extras(problem, None)

    def _conversation(self, problem: Problem) -> tuple[Sequence[Message], TurnExtras]:
        messages, extras = with_tool_roles(problem.messages, self._extras(problem))
        return with_system_prompt(messages, extras, self.system_prompt)

    def _prompt_fault(self, problem: Problem) -> str | None:
        try:
            messages, extras = self._conversation(problem)
            self.tokenizer.check_prompt(messages, problem.images, extras)
        except (InputError, Unusable) as error:
            return _reason(problem, error)
        return None


def _stand_in(roles: Sequence[str]) -> Problem:
    return Problem("A prompt", tuple(Message(role, "1") for role in roles), "")


def _reason(problem: Problem, error: Exception) -> str:
    return str(error).removeprefix(f"{problem.id}: ")


def opens_reasoning(tokenizer: Tokenizer, prompt: Tokens, prefill: str = "") -> bool:
    """Say whether the chat template or the prefill has left `<think>` open for the model."""
    before = tokenizer.decode(prompt[-8 - len(prefill.encode()) :]).rstrip().removesuffix(prefill.strip())
    text = "<think>" * before.rstrip().endswith("<think>") + prefill
    return text.rfind("<think>") > text.rfind("</think>")
