"""Put a run's guide together. The HMM is fitted on first use, and kept with the run."""

import hashlib
import math
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from stridewise.config.recipes import TrainRecipe
from stridewise.core.protocols import Guide, Sampler, Tokenizer
from stridewise.core.seeds import derive
from stridewise.core.types import Request, Tokens, as_tokens
from stridewise.methods.ctrl_r import hmm
from stridewise.methods.ctrl_r.automaton import compile_library
from stridewise.methods.phrases import Library, usual_tokens
from stridewise.runs.folder import RunFolder
from stridewise.trainer.context import RolloutContext
from stridewise.utils import console, files
from stridewise.utils.errors import InputError, brief


@dataclass(frozen=True)
class HmmStore:
    file: Path
    origin: str
    """Names all that a fit depends on. A stored HMM of another origin is fitted again."""

    @classmethod
    def of(cls, folder: RunFolder, recipe: TrainRecipe, revision: str, data: str) -> "HmmStore":
        own = recipe.ctrl_r
        sampling = recipe.seed, recipe.temperature, recipe.max_new_tokens, recipe.system_prompt
        origin = derive(revision, data, repr(sampling), repr((own.states, own.fit_tokens, own.haste, own.hmm)))
        return cls(folder.hmm, f"{origin:016x}")


def guide_for(
    recipe: TrainRecipe,
    library: Library,
    rollout_context: RolloutContext,
    sampler: Sampler,
    width: int,
    store: HmmStore | None,
) -> Guide:
    """`sampler` must still have the starting weights."""
    settings, tokenizer = recipe.ctrl_r, rollout_context.tokenizer
    automaton = compile_library(library, tokenizer.token_bytes, tokenizer.stop_ids)
    if settings.guide == "learned":
        from stridewise.methods.ctrl_r.learned import LearnedGuide

        usual = [
            tokens for phrases in library.values() for phrase in phrases for tokens in usual_tokens(phrase, tokenizer)
        ]
        return LearnedGuide(settings, automaton, usual, tokenizer.token_bytes, width)
    from stridewise.methods.ctrl_r.tractable import HmmGuide

    return HmmGuide(_hmm_for(recipe, rollout_context, sampler, store), automaton, settings.unguided)


def read_hmm(source: str | Path, tokenizer: Tokenizer) -> tuple[hmm.Hmm, str]:
    """An HMM and its origin, from a run or from the file itself."""
    path = Path(source).expanduser()
    file = RunFolder(path).hmm if path.is_dir() else path
    try:
        with safe_open(file, "np") as stored:
            fitted_for, origin = ((stored.metadata() or {})[key] for key in ("tokenizer", "origin"))
            model = hmm.Hmm(*(stored.get_tensor(field.name) for field in fields(hmm.Hmm)))
    except (OSError, KeyError, SafetensorError) as error:
        raise InputError(
            f"{file} is not the HMM of a ctrl-r run: {brief(error)}. Leave it out, and one will be fitted."
        ) from None
    if fitted_for != _fingerprint(tokenizer):
        raise InputError(f"The HMM {file} was fitted for another tokenizer. Leave it out, and one will be fitted.")
    return model, origin


def _hmm_for(recipe: TrainRecipe, rollout_context: RolloutContext, sampler: Sampler, store: HmmStore | None) -> hmm.Hmm:
    if store and rollout_context.ranks.lead(store.file.exists):
        kept, origin = read_hmm(store.file, rollout_context.tokenizer)
        if origin == store.origin:
            return kept
    model = (
        read_hmm(recipe.ctrl_r.hmm, rollout_context.tokenizer)[0]
        if recipe.ctrl_r.hmm
        else _fit(recipe, rollout_context, sampler)
    )
    model = hmm.Hmm(*(np.ascontiguousarray(values) for values in vars(model).values()))  # as a resumed run reads it
    if store:
        rollout_context.ranks.lead(lambda: _keep(model, store, rollout_context.tokenizer))
    return model


def _keep(model: hmm.Hmm, store: HmmStore, tokenizer: Tokenizer) -> None:
    with files.atomic_write(store.file) as scratch:
        scratch.write_bytes(save(vars(model), {"tokenizer": _fingerprint(tokenizer), "origin": store.origin}))


def _fit(recipe: TrainRecipe, rollout_context: RolloutContext, sampler: Sampler) -> hmm.Hmm:
    settings, tokenizer = recipe.ctrl_r, rollout_context.tokenizer
    console.note(f"Fitting the guide's HMM to {settings.fit_tokens:,} tokens from the starting policy.")
    responses: list[Tokens] = []
    total, length = 0, float(recipe.max_new_tokens)
    with console.Progress("token", settings.fit_tokens, log_every=10) as progress:
        while total < settings.fit_tokens:
            count, requests = min(64, math.ceil((settings.fit_tokens - total) / length / 2)), []
            for place, problem in enumerate(rollout_context.order.spare(count, len(responses), "hmm"), len(responses)):
                prompt = rollout_context.env.prompt(problem)
                room, seed = (
                    min(recipe.max_new_tokens, tokenizer.context - len(prompt)),
                    derive(recipe.seed, "hmm", place),
                )
                requests.append(
                    Request(prompt, 2, room, recipe.temperature, seed, tokenizer.stop_ids, images=problem.images)
                )
            responses += [sample.tokens for samples in sampler.sample(requests) for sample in samples]
            total = sum(map(len, responses))
            length = total / len(responses)
            progress.update(min(total, settings.fit_tokens))
    with console.Progress("EM iteration", hmm.ITERATIONS, log_every=10) as progress:

        def report(iteration: int, likelihood: float) -> None:
            progress.update(iteration, f"log-likelihood {likelihood:.3f}")

        seed = derive(recipe.seed, "em")
        fitted = rollout_context.ranks.lead(
            lambda: hmm.fit_hmm(responses, len(tokenizer.token_bytes), settings.states, seed, report)
        )
    # An HMM cannot tell that a response is about to end. Unless it is made to expect that, it puts the phrase off too
    # long, and must then force it in after the answer.
    stops = as_tokens([token for token in sorted(tokenizer.stop_ids) if token < len(tokenizer.token_bytes)])
    return fitted.with_floor(stops[:1], min(settings.haste / length, 0.5))


def _fingerprint(tokenizer: Tokenizer) -> str:
    return hashlib.sha256(b"\xff".join(tokenizer.token_bytes)).hexdigest()
