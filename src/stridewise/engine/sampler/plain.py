"""This sampler serves architectures off the fast path. `generate` runs the model, and we sample the tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from stridewise.core.types import Request, Sample, Tokens
from stridewise.engine.cpu.memory import catch_oom
from stridewise.engine.model.model import Model
from stridewise.engine.sampler.token_sampling import TokenSampler, scored


class PlainSampler:
    def __init__(self, model: Model) -> None:
        self._model = model
        model.module.generation_config = GenerationConfig()  # The model's own would add penalties and forced tokens.

    def refresh(self) -> None:
        """Nothing needs refreshing, because this samples from the learner's own modules."""

    @catch_oom("sample", "Lower --group-size or --max-new-tokens.")
    def sample(self, requests: Sequence[Request]) -> list[list[Sample]]:
        return [self._continue(r) if r.given is None else [self._score(r, r.given)] * r.count for r in requests]

    @torch.no_grad()
    def _score(self, request: Request, given: Tokens) -> Sample:
        return scored(self._model.plain_logits(request.prompt, given), request)

    @torch.no_grad()
    def _continue(self, request: Request) -> list[Sample]:
        device = self._model.device
        sampler = TokenSampler([(request, index) for index in range(request.count)])
        hidden: list[Tensor] = []

        def note_hidden(_head: Any, inputs: tuple[Tensor]) -> None:
            hidden[:] = inputs

        def choose(_tokens: Tensor, logits: Tensor) -> Tensor:
            """Return scores that leave greedy decoding no choice but the sampled token."""
            live, chosen = sampler.live, np.zeros(request.count, np.int64)
            if len(live):
                with torch.autocast(device.type, enabled=False):
                    chosen[live], _ = sampler.advance(
                        hidden.pop()[:, -1] if hidden else logits, logits.__getitem__, live
                    )
            return torch.zeros_like(logits).scatter_(1, torch.from_numpy(chosen)[:, None].to(device), 1.0)

        def all_ended(tokens: Tensor, _scores: Any, **_: Any) -> Tensor:
            return torch.full((len(tokens),), not len(sampler.live), device=device)

        prompts = torch.from_numpy(request.prompt).to(device).repeat(request.count, 1)
        head = self._model.module.get_output_embeddings()
        with self._model.autocast(), head.register_forward_pre_hook(note_hidden):
            self._model.module.generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                max_new_tokens=request.max_new_tokens,
                logits_processor=[choose],
                stopping_criteria=[all_ended],
            )
        return [sampler.samples[continuation] for continuation in range(request.count)]
