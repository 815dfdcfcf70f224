"""TRL's GRPOTrainer, with a credit of Stridewise in place of its advantages.

The reward is TRL's weighted sum, and a response with no reward at all gets no credit. `scale_rewards="none"` turns
`grpo.divide_by_std` off. The loss and the logged advantage stay TRL's, so `het` needs its upper clip of 0.28 set there.
A function's `answer` is the column `answer` or `solution`, and its `correct` is None. Images, vLLM and Liger kernels go
through TRL's own code, and are untested with this class.
"""

import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from stridewise.commands.advantages import ArrayCredit, Credit
from stridewise.core.token_text import decode_tokens
from stridewise.engine.model.token_bytes import token_bytes
from stridewise.utils.errors import InputError, import_extra

_SUPPORTED = "1.20"
"""The class overrides private methods of TRL, so each release must be read and tested before it is let in."""

if not (_version := import_extra("trl", "trl", "stridewise.trl").__version__).startswith(f"{_SUPPORTED}."):
    raise InputError(
        f"stridewise.trl needs TRL {_SUPPORTED}, and {_version} is installed. "
        f'Run: python -m pip install "trl=={_SUPPORTED}.*"'
    )

import torch  # noqa: E402
import trl  # noqa: E402
from accelerate.utils import gather_object  # noqa: E402

__all__ = ["GRPOTrainer"]


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """A trainer that takes TRL's arguments, and a `credit` with its `settings` as in `stridewise.advantages`."""

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *more: Any,
        credit: Credit = "grpo",
        settings: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        self._credit = _credit_for(credit, settings or {}, args or trl.GRPOConfig)  # the class has the defaults
        super().__init__(model, reward_funcs, args, *more, **keywords)

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Any:
        """Note what TRL's batch leaves out: all processes' rewards, and the tokens of masked responses."""
        rewards = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        self._scored = rewards, prompts, completion_ids_list
        return rewards

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        """Every process credits the whole generation batch, since a group may lie across processes."""
        batch = super()._generate_and_score_completions(inputs)
        per_function, prompts, completions = self._scored
        rewards = (per_function * self.reward_weights.to(per_function.device)).nansum(dim=1)
        rewards[per_function.isnan().all(dim=1)] = torch.nan
        size = self.num_generations if self.model.training else self.num_generations_eval

        local = self._token_fields(batch, completions)
        if self._credit.method.reads_anything:
            local |= self._text_fields(inputs, prompts, completions)
            local["prompt"] = self._prompt_ids(batch)
        fields = {name: gather_object(values) for name, values in local.items()} | {"step": self.state.global_step + 1}
        credited = self._credit(rewards, torch.arange(len(rewards)) // size, fields)

        advantages, first = torch.zeros(batch["completion_ids"].shape), self.accelerator.process_index * len(inputs)
        for row, values in zip(advantages, credited[first : first + len(inputs)], strict=True):
            row[: len(values)] = torch.from_numpy(values)
        return batch | {"advantages": advantages.to(batch["advantages"])}

    def _compute_loss(self, model: Any, inputs: Any) -> Any:
        """TRL trims the padding of each micro-batch from everything but the advantages."""
        trimmed = inputs["advantages"][:, : inputs["completion_ids"].size(1)]
        return super()._compute_loss(model, inputs | {"advantages": trimmed})

    def _token_fields(self, batch: Mapping[str, Any], completions: Sequence[Sequence[int]]) -> dict[str, Any]:
        """Entropies and log-probs cost a forward pass, which is made only if the credit may read them."""
        ids, lengths = batch["completion_ids"], [len(tokens) for tokens in completions]
        present = (torch.arange(ids.size(1)) < torch.tensor(lengths)[:, None]).to(batch["completion_mask"])
        padded = {"tokens": ids, "mask": present * batch.get("tool_mask", 1)}
        if self._credit.method.reads_entropy or self._credit.method.reads_anything:
            forward, args = self._get_per_token_logps_and_entropies, self.args
            with torch.no_grad():
                padded["logprobs"], padded["entropy"], _ = forward(
                    self.model,
                    torch.cat([batch["prompt_ids"], ids], dim=1),
                    torch.cat([batch["prompt_mask"], present], dim=1),
                    ids.size(1),
                    args.per_device_train_batch_size if self.model.training else args.per_device_eval_batch_size,
                    compute_entropy=True,
                    **{name: batch[name] for name in inspect.signature(forward).parameters if name in batch},  # images
                )
        return {name: [row[:n] for row, n in zip(rows.tolist(), lengths, strict=True)] for name, rows in padded.items()}

    def _prompt_ids(self, batch: Mapping[str, Any]) -> list[list[int]]:
        return [ids[mask.bool()].tolist() for ids, mask in zip(batch["prompt_ids"], batch["prompt_mask"], strict=True)]

    def _text_fields(self, inputs: Any, prompts: Any, completions: Sequence[Sequence[int]]) -> dict[str, Any]:
        stops = {*self.eos_token_ids, self._tokenizer.pad_token_id}
        return {
            "text": self._tokenizer.batch_decode(completions, skip_special_tokens=True),
            "pieces": [decode_tokens(tokens, self._token_bytes) for tokens in completions],
            "cut_off": [tokens[-1] not in stops for tokens in completions],
            "question": [_question(prompt) for prompt in prompts],
            "answer": [row.get("answer", row.get("solution")) for row in inputs],
            "columns": [dict(row) for row in inputs],
        }

    @cached_property
    def _token_bytes(self) -> list[bytes]:
        return token_bytes(self._tokenizer, len(self._tokenizer))


def _question(prompt: Any) -> str:
    content = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def _credit_for(credit: Credit, settings: Mapping[str, Any], args: Any) -> ArrayCredit:
    """Refuse a credit that TRL cannot serve, and arguments of TRL that would silently change or lose it."""
    checked = ArrayCredit(credit, settings)
    name, method = checked.name, checked.method
    if method.columns:
        raise InputError(
            f"The credit {name} needs samples from the middle of each response, which TRL cannot give. "
            "Use stridewise.train."
        )
    for argument, allowed in (
        ("scale_rewards", ("group", "none")),
        ("multi_objective_aggregation", ("sum_then_normalize",)),
    ):
        if (value := getattr(args, argument)) not in allowed:
            raise InputError(
                f"With {argument}='{value}' TRL scales advantages over the whole batch, which {name} does not. "
                f"Set {argument}='{allowed[0]}'."
            )
    if args.importance_sampling_level == "sequence" and (method.reads_entropy or method.reads_anything):
        raise InputError(
            f"With importance_sampling_level='sequence' TRL would average the credit {name} over each response's "
            "tokens. Set importance_sampling_level='token'."
        )
    if args.scale_rewards == "none" and hasattr(method, "grpo"):
        return ArrayCredit(credit, {"grpo.divide_by_std": False, **settings})
    return checked
