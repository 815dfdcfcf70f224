"""Decide which of a run's models sample on servers, and refuse what such a run cannot do."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from stridewise.config.recipes import TrainRecipe
from stridewise.core.protocols import POLICY, VERIFIER
from stridewise.core.ranks import Ranks
from stridewise.core.types import Problem
from stridewise.engine.vllm.client import Server
from stridewise.tasks.envs.question import QuestionEnv
from stridewise.tasks.envs.sources import maker_of
from stridewise.utils import console
from stridewise.utils.errors import InputError

if TYPE_CHECKING:
    from stridewise.engine.model.source import ModelSource
    from stridewise.engine.vllm.service import Service


def servers_for(recipe: TrainRecipe) -> dict[str, list[Server]]:
    """Return the servers by the model's name. No server is asked anything yet."""
    needs = recipe.needs
    if recipe.sample_ahead and (not recipe.sampler or needs.local_logits):
        raise InputError(
            "sample_ahead needs a server that samples while the ranks learn, and guided rollouts come from none. "
            f"{'Leave it out' if needs.local_logits else 'Give --sampler, or leave it out'}."
        )
    addresses = {POLICY: recipe.sampler}
    if needs.verifier:
        shares = recipe.lora and needs.verifier.model in (None, recipe.model)
        addresses[VERIFIER] = recipe.verifier_sampler or (recipe.sampler if shares else None)
    servers = {name: [Server(url, recipe.patience_seconds) for url in own] for name, own in addresses.items() if own}
    named = [server.address for own in servers.values() for server in own]
    if not recipe.lora and len(set(named)) < len(named):
        raise InputError("A server holds one set of full weights. Name each only once, or train with --lora.")
    return servers


@contextmanager
def services_for(
    recipe: TrainRecipe, sources: Mapping[str, "ModelSource"], folder: Path, ranks: Ranks
) -> Iterator[dict[str, "Service"]]:
    from stridewise.engine.vllm.service import Service

    services = {
        name: Service(servers, sources[name], recipe, bool(recipe.lora), folder / name, ranks)
        for name, servers in servers_for(recipe).items()
    }
    if POLICY in services and recipe.needs.local_logits:
        console.note("Guided rollouts are sampled on each rank, which has the logits. The servers sample the rest.")
    if POLICY in services and VERIFIER in sources and VERIFIER not in services:
        console.note("The verifier samples on each rank. Set verifier_sampler to give it servers of its own.")
    with ExitStack() as stack:
        for service in services.values():
            stack.enter_context(service.borrowed())
        yield services


def refuse_short_context(recipe: TrainRecipe, context: int, env: QuestionEnv, problems: Sequence[Problem]) -> None:
    """`context` is the servers'. The length of a multi-turn episode shows only when it is played."""
    if context >= env.tokenizer.context:
        return
    limit = max(recipe.max_new_tokens, recipe.held_out_sampling.max_new_tokens if recipe.eval_data else 0)
    if long := env.longer_than([p for p in problems if not maker_of(p)], context - limit):
        needed = min(max(length for _, length in long) + limit, env.tokenizer.context)
        raise InputError(
            f"A server takes {context:,} tokens, and the longest prompt with its response needs {needed:,}. "
            "Start it with a larger --max-model-len, or lower --max-new-tokens."
        )
