"""Build a run's guide. The HMM is fitted on first use, and kept with the run.

The samples to which it is fitted count in neither `sampled_tokens` nor `flops`. How well it fits affects only the
steering: the importance weights are exact for whatever guide was used.
"""

import hashlib
import math
from dataclasses import fields
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from stridewise.core.arrays import Tokens, as_tokens
from stridewise.core.protocols import Guide, Tokenizer
from stridewise.core.rollouts import rollouts_of
from stridewise.core.samples import Request
from stridewise.core.seeds import derive
from stridewise.methods.ctrl_r import hmm
from stridewise.methods.ctrl_r.automaton import compile_library
from stridewise.methods.ctrl_r.settings import CtrlRSettings
from stridewise.methods.phrases import usual_tokens
from stridewise.methods.spec import Resources
from stridewise.runs.checksums import set_aside
from stridewise.trainer.context import StepContext
from stridewise.utils import console, files
from stridewise.utils.errors import InputError, brief

FILE = "hmm.safetensors"
TRIAL_FIT_TOKENS = 2000
_CHANCE: TypeAdapter[float] = TypeAdapter(Annotated[float, Field(ge=0, lt=1)])


def build_guide(settings: CtrlRSettings, resources: Resources) -> Guide:
    tokenizer = resources.context.tokenizer
    library = resources.library
    run = resources.context.rollouts
    automaton = compile_library(library, tokenizer.token_bytes, tokenizer.stop_ids, settings.sentence_start)
    if settings.guide == "learned":
        from stridewise.methods.ctrl_r.learned import LearnedGuide

        usual = [
            tokens for phrases in library.values() for phrase in phrases for tokens in usual_tokens(phrase, tokenizer)
        ]
        return LearnedGuide(settings, automaton, usual, tokenizer.token_bytes, resources.hidden_size, run.ranks)
    from stridewise.methods.ctrl_r.chances import check_size
    from stridewise.methods.ctrl_r.tractable import HmmGuide

    longest = math.ceil(settings.deadline * run.sampling.max_new_tokens)
    if not settings.hmm:  # The fit is slow, so this comes first.
        check_size(automaton, settings.states, longest)
    model, another_turn = _hmm_for(settings, resources)
    check_size(automaton, len(model.initial), longest)
    return HmmGuide(model, automaton, settings, another_turn if _has_turns(resources.context) else 0.0)


def read_hmm(source: str | Path, tokenizer: Tokenizer) -> tuple[hmm.Hmm, float, str]:
    """Read an HMM, its chance of another turn and its origin, from a run or from the file itself."""
    path = Path(source).expanduser()
    file = path / FILE if path.is_dir() else path
    try:
        with safe_open(file, "np") as stored:
            metadata = stored.metadata() or {}
            fitted_for = metadata["tokenizer"]
            origin = metadata["origin"]
            another_turn = _CHANCE.validate_python(metadata.get("another_turn", 0))
            model = hmm.Hmm(*(stored.get_tensor(field.name) for field in fields(hmm.Hmm)))
    except (OSError, KeyError, ValueError, SafetensorError) as error:
        raise InputError(
            f"{file} is damaged, or is not the HMM of a ctrl-r run: {brief(error)}. "
            "Leave it out, and one will be fitted."
        ) from None
    if "sha256" in metadata and metadata["sha256"] != _checksum(model):
        raise InputError(f"{file} is damaged: it does not match its checksum. Leave it out, and one will be fitted.")
    if fitted_for != _fingerprint(tokenizer):
        raise InputError(f"The HMM {file} was fitted for another tokenizer. Leave it out, and one will be fitted.")
    return model, another_turn, origin


def _hmm_for(settings: CtrlRSettings, resources: Resources) -> tuple[hmm.Hmm, float]:
    """The origin is a hash of all that a fit depends on. A stored HMM of another origin is fitted again."""
    tokenizer = resources.context.tokenizer
    ranks = resources.context.rollouts.ranks
    file = resources.folder and resources.folder / FILE
    fit_settings = settings.states, settings.fit_tokens, settings.haste, settings.hmm
    origin = f"{derive(*resources.origin, repr(fit_settings)):016x}"
    if file and ranks.lead(lambda: _is_usable(file, tokenizer)):
        kept, another_turn, its_origin = read_hmm(file, tokenizer)
        if its_origin == origin:
            return kept, another_turn
    if not file:
        settings = settings.model_copy(update={"fit_tokens": min(settings.fit_tokens, TRIAL_FIT_TOKENS)})
    model, another_turn = read_hmm(settings.hmm, tokenizer)[:2] if settings.hmm else _fit(settings, resources.context)
    model = hmm.Hmm(*(np.ascontiguousarray(values) for values in vars(model).values()))  # as a resumed run reads it
    if file:
        metadata = {"tokenizer": _fingerprint(tokenizer), "origin": origin, "another_turn": repr(another_turn)}
        ranks.lead(lambda: _keep(model, file, metadata))
    return model, another_turn


def _is_usable(file: Path, tokenizer: Tokenizer) -> bool:
    """Return whether the run has a whole HMM. A damaged one is set aside, since the same fit can be made again."""
    if not file.exists():
        return False
    try:
        read_hmm(file, tokenizer)
    except InputError:
        console.warn(f"{file} is damaged, or not this run's. It is now {set_aside(file)}, and the HMM is made again.")
        return False
    return True


def _checksum(model: hmm.Hmm) -> str:
    return hashlib.sha256(b"".join(values.tobytes() for values in vars(model).values())).hexdigest()


def _keep(model: hmm.Hmm, file: Path, metadata: dict[str, str]) -> None:
    with files.atomic_write(file) as scratch:
        scratch.write_bytes(save(vars(model), metadata | {"sha256": _checksum(model)}))


def _has_turns(context: StepContext) -> bool:
    return context.rollouts.env.has_turns(context.rollouts.order.extra_draws(1, 0, "hmm")[0])


def _sample_episodes(context: StepContext, count: int, done: int) -> list[list[Tokens]]:
    """Return the policy's turns in two episodes for each of `count` problems. A lone turn needs no grading."""
    run = context.rollouts
    tokenizer = context.tokenizer
    requests = []
    problems = run.order.extra_draws(count, done, "hmm")
    if _has_turns(context):
        rollouts = rollouts_of(context.roll_out(problems, f"hmm {done}", 2))
        return [[r.tokens[start:stop] for start, stop in r.turn_spans] for r in rollouts]
    for place, problem in enumerate(problems, done):
        prompt = run.env.prompt(problem)
        seed = derive(run.seed, "hmm", place)
        room = min(run.sampling.max_new_tokens, tokenizer.context - len(prompt))
        requests.append(Request(prompt, 2, room, context.temperature, seed, tokenizer.stop_ids, images=problem.images))
    return [[sample.tokens] for samples in context.sample(requests) for sample in samples]


def _fit(settings: CtrlRSettings, context: StepContext) -> tuple[hmm.Hmm, float]:
    """Return an HMM of the starting policy's turns, and the share of those turns that another follows."""
    run = context.rollouts
    tokenizer = context.tokenizer
    console.note(f"Fitting the guide's HMM to {settings.fit_tokens:,} tokens from the starting policy.")
    episodes: list[list[Tokens]] = []
    total = 0
    with console.Progress("token", settings.fit_tokens, log_every=10) as progress:
        while total < settings.fit_tokens:
            each = total / len(episodes) if total else run.sampling.max_new_tokens
            count = min(64, math.ceil((settings.fit_tokens - total) / each / 2))
            episodes += _sample_episodes(context, count, len(episodes))
            total = sum(len(turn) for turns in episodes for turn in turns)
            progress.update(min(total, settings.fit_tokens))
    responses = [turn for turns in episodes for turn in turns]
    length = total / len(responses)
    another_turn = sum(len(turns[1:]) for turns in episodes) / len(responses)
    with console.Progress("EM iteration", hmm.ITERATIONS, log_every=10) as progress:

        def report(iteration: int, likelihood: float) -> None:
            progress.update(iteration, f"log-likelihood {likelihood:.3f}")

        seed = derive(run.seed, "em")
        fitted = run.ranks.lead(
            lambda: hmm.fit_hmm(responses, len(tokenizer.token_bytes), settings.states, seed, report)
        )
    # An HMM cannot tell that a response is about to end. Unless it is made to expect that, it puts the phrase off too
    # long, and must then force it in after the answer.
    stops = as_tokens([token for token in sorted(tokenizer.stop_ids) if token < len(tokenizer.token_bytes)])
    return fitted.with_floor(stops[:1], min(settings.haste / length, 0.5)), another_turn


def _fingerprint(tokenizer: Tokenizer) -> str:
    return hashlib.sha256(b"\xff".join(tokenizer.token_bytes)).hexdigest()
