"""Find the models that a method declares beside the policy, and refuse those that do not fit it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from stridewise.core.protocols import POLICY, Actor, Scorer, TokenScores
from stridewise.core.rollouts import Group
from stridewise.engine.settings import ModelSettings
from stridewise.methods.spec import NamedModel
from stridewise.utils.errors import InputError

if TYPE_CHECKING:
    from stridewise.engine.model.source import ModelSource

Sources = Mapping[str, "ModelSource"]
"""Each model's config and tokenizer, by the model's name. The policy comes first."""


def sources_for(
    policy: "ModelSource",
    settings: ModelSettings,
    models: Mapping[str, NamedModel],
    pinned_revision: Callable[[str], str | None] = lambda _: None,
) -> Sources:
    """Read the small files of the declared models. One that begins as the policy does has the policy's own source."""
    sources = {POLICY: policy}
    for name, model in models.items():
        if model.begins_as(settings.model) and not model.server:
            sources[name] = policy
            continue
        try:
            sources[name] = source_at(str(model.source), settings, pinned_revision(name), model.server)
        except InputError as error:
            raise InputError(f"The model '{name}' cannot be used. {error}") from None
        if model.scores_policy:
            _refuse_other_ids(name, sources[name], policy)
    return sources


def source_at(
    model: str, settings: ModelSettings, revision: str | None = None, server: str | None = None
) -> "ModelSource":
    """Read another model with the policy's settings. If a `server` has its weights, they are never loaded."""
    from stridewise.engine.model.source import ModelSource
    from stridewise.engine.vllm.scorer import ServedSource

    settings = settings.model_copy(update={"model": model, "revision": None})
    if server:
        return ServedSource(settings.model_copy(update={"quantize": None}), revision, server)
    return ModelSource(settings, revision)


def fitted_to_policy(actor: Actor, name: str, source: "ModelSource") -> Actor:
    """Return the actor with a scorer that takes any tokens that the policy can sample."""
    embeddings = source.config.get_text_config().vocab_size
    return replace(actor, scorer=_FittedScorer(actor.scorer, name, source, last_id=embeddings - 1))


@dataclass(frozen=True)
class _FittedScorer:
    """The policy's embeddings may be padded further than this model's. An id beyond them counts as the last one."""

    scorer: Scorer
    name: str
    source: "ModelSource"
    last_id: int

    def score(self, groups: Sequence[Group], temperature: float) -> list[TokenScores]:
        for group in groups:
            self._refuse_unreadable(group)
        return self.scorer.score([self._clipped(group) for group in groups], temperature)

    def _clipped(self, group: Group) -> Group:
        rollouts = [replace(rollout, tokens=np.minimum(rollout.tokens, self.last_id)) for rollout in group.rollouts]
        return replace(group, prompt=np.minimum(group.prompt, self.last_id)).with_rollouts(rollouts)

    def _refuse_unreadable(self, group: Group) -> None:
        model = f"The model '{self.name}', {self.source.name},"
        if group.problem.images and not self.source.image_processor:
            raise InputError(f"{model} reads no images, and {group.problem.id} has some. Choose a vision model.")
        context = self.source.tokenizer.context
        for rollout in group.rollouts:
            length = max(len(row.prompt) + len(row.tokens) for row in rollout.rows(group.prompt))
            if length > context:
                raise InputError(
                    f"{model} has a context of {context:,} tokens, and a response to {group.problem.id} has "
                    f"{length:,} with its prompt. Lower --max-new-tokens, or choose a model with a longer context."
                )


def _refuse_other_ids(name: str, source: "ModelSource", policy: "ModelSource") -> None:
    """Each of the policy's tokens must have the same id in the other model, which may have further tokens."""
    their_ids = source.tokenizer.hf.get_vocab()
    policy_ids = policy.tokenizer.hf.get_vocab()
    differing = [token for token, token_id in policy_ids.items() if their_ids.get(token) != token_id]
    if not differing:
        return
    token = min(differing, key=policy_ids.__getitem__)
    theirs = f"{their_ids[token]} in '{name}'" if token in their_ids else f"no token of '{name}'"
    raise InputError(
        f"The model '{name}', {source.name}, cannot score the policy's tokens, since its tokenizer differs in "
        f"{len(differing):,} of their ids: {token!r} is {policy_ids[token]} in the policy and {theirs}. "
        f"Choose a model with the tokenizer of {policy.name}."
    )
