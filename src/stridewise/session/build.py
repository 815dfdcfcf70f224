"""Put a run's models, method and scene together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stridewise.config.recipes import TrainRecipe
from stridewise.core.protocols import POLICY
from stridewise.core.ranks import ALONE, Ranks
from stridewise.core.types import Problem
from stridewise.methods.ctrl_r.baselines import hinted
from stridewise.methods.phrases import BUILT_IN, FOR_IMAGES, FOR_TEXT, Library, PhraseFinder
from stridewise.methods.feedback.client import VERIFIER, VerifierClient
from stridewise.methods.feedback.redirection import Redirector
from stridewise.methods.feedback.schedule import Cast
from stridewise.methods.registry import build_method
from stridewise.session.data import Task, answer_probe_for
from stridewise.session.guiding import HmmStore, guide_for, read_hmm
from stridewise.methods.phrase_files import fitting, read_library
from stridewise.trainer.context import RolloutContext
from stridewise.trainer.data_order import Order
from stridewise.trainer.prefetch import RolloutPrefetcher
from stridewise.trainer.rollout import Sampling
from stridewise.trainer.sharing import SharedAnswerProbe, SharedEnv, SharedSampler
from stridewise.trainer.trainer import Trainer

if TYPE_CHECKING:
    from stridewise.engine.model.source import ModelSource
    from stridewise.engine.vllm.service import Service


@dataclass(frozen=True)
class Extras:
    """What a method reads besides the model and the data. All of it is checked before any weights load."""

    library: Library
    verifier: "ModelSource | None"


def library_for(recipe: TrainRecipe, problems: Sequence[Problem]) -> Library:
    guided = FOR_IMAGES if all(problem.images for problem in problems) else FOR_TEXT
    return read_library(recipe.patterns, guided if recipe.ctrl_r.uses_patterns else BUILT_IN)


def extras_for(
    recipe: TrainRecipe, source: "ModelSource", library: Library, verifier_commit: str | None = None
) -> Extras:
    from stridewise.engine.model.source import ModelSource

    if recipe.ctrl_r.uses_patterns:
        library = fitting(library, source.tokenizer, recipe.max_new_tokens, named=recipe.patterns is not None)
    if recipe.ctrl_r.guide == "hmm" and recipe.ctrl_r.hmm:
        read_hmm(recipe.ctrl_r.hmm, source.tokenizer)
    verifier = source if recipe.feedback.use else None
    if verifier and recipe.feedback.verifier not in (None, recipe.model):
        own = recipe.model_copy(update={"model": recipe.feedback.verifier, "revision": None})
        verifier = ModelSource(own, verifier_commit)
    return Extras(library, verifier)


def build_trainer(
    recipe: TrainRecipe,
    source: "ModelSource",
    env: Task,
    problems: Sequence[Problem],
    extras: Extras | None = None,
    store: HmmStore | None = None,
    ranks: Ranks = ALONE,
    services: Mapping[str, "Service"] | None = None,
) -> Trainer:
    """Loads the weights. `run_step` needs nothing else. A model with no service samples in this process."""
    from stridewise.engine.actors import actor_for
    from stridewise.engine.model.model import load_model

    extras, services = extras or extras_for(recipe, source, library_for(recipe, problems)), services or {}
    if probing := answer_probe_for(recipe, env, problems):
        probing = SharedAnswerProbe(probing[0], ranks), probing[1]
    sampling = Sampling(recipe.group_size, recipe.max_new_tokens, recipe.temperature, keep=recipe.credit_kind.probes)
    order = Order(hinted(problems, extras.library, recipe.ctrl_r, recipe.seed), recipe.prompts, recipe.seed)
    finder = PhraseFinder(extras.library, env.tokenizer) if recipe.ctrl_r.uses_patterns or recipe.patterns else None
    rollout_context = RolloutContext(env, env.tokenizer, order, sampling, recipe.seed, finder, ranks)

    network = load_model(source, recipe, recipe, recipe.seed)
    models = {POLICY: (network, recipe)}
    guide = cast = None
    if verifier := extras.verifier:
        second = network.twin() if verifier is source else load_model(verifier, recipe, recipe, recipe.seed)
        models[VERIFIER] = second, _of_verifier(recipe)
        cast = Cast(
            VerifierClient(recipe.feedback, verifier.tokenizer, recipe.max_new_tokens),
            Redirector(recipe.feedback, SharedEnv(env, ranks), env.tokenizer, recipe.max_new_tokens),
        )
    actors = {}
    for name, (model, own) in models.items():
        guided, service = name == POLICY and bool(recipe.ctrl_r.guide), services.get(name)
        actors[name] = actor_for(model, own, own.temperature, own.cache_gb, own.loss.kl > 0, ranks, service, guided)
    if recipe.ctrl_r.guide:
        width = source.config.get_text_config().hidden_size
        guide = guide_for(
            recipe, extras.library, rollout_context, SharedSampler(actors[POLICY].sampler, ranks), width, store
        )
    ahead = RolloutPrefetcher(recipe.steps if recipe.sample_ahead and POLICY in services else 0)
    return Trainer(build_method(recipe, recipe.max_new_tokens, probing, guide, cast), actors, rollout_context, ahead)


def _of_verifier(recipe: TrainRecipe) -> TrainRecipe:
    still = {"weight_decay": 0.0, "loss": recipe.loss.model_copy(update={"kl": 0.0})} if recipe.feedback.frozen else {}
    return recipe.model_copy(update={"lr": recipe.feedback.verifier_lr or recipe.lr, **still})
