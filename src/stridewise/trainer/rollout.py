"""Roll out a group of episodes for each problem, from their beginnings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from stridewise.core.arrays import Tokens, as_tokens, common_length
from stridewise.core.env import Env, Episode, Observation, Reply, TurnLimits
from stridewise.core.problems import Problem
from stridewise.core.protocols import Sampler, Tokenizer
from stridewise.core.ranks import Ranks
from stridewise.core.rollouts import Group, RevealedPart, Rollout
from stridewise.core.verdicts import Verdict
from stridewise.trainer.notes import with_hint
from stridewise.trainer.play import Member, PendingTurn, Sampling, awaited, batches_at_once, play, under_way


def roll_out(
    problems: Sequence[Problem],
    seeds: Sequence[int],
    sampler: Sampler,
    env: Env,
    tokenizer: Tokenizer,
    sampling: Sampling,
    revealed: Sequence[RevealedPart | None] | None = None,
) -> list[Group]:
    """Return a graded group for each problem, drawn from that problem's seed, after its revealed part if it has one."""
    planned = [
        _PlannedGroup(problem, seed, part, _members(problem, seed, sampling))
        for problem, seed, part in zip(problems, seeds, revealed or [None] * len(problems), strict=True)
    ]
    parts: list[list[Group]] = [[] for _ in problems]
    for batch in batches_at_once(env, problems, sampling.group_size):
        together = [replace(planned[place], members=planned[place].members[members]) for place, members in batch]
        for (place, _), part in zip(batch, _play_groups(together, sampler, env, tokenizer, sampling), strict=True):
            parts[place].append(part)
    return [env.revised(_joined(group_parts)) for group_parts in parts]


def collect_groups(ranks: Ranks, problems: Sequence[Problem], share: Callable[[], Sequence[Group]]) -> list[Group]:
    """Exchange the groups of each rank's share of the problems. All ranks have the problems, so none are sent."""
    no_problem = Problem("", (), "")
    groups = ranks.collect(lambda: [replace(g, problem=no_problem) for g in share()], ranks.in_turn(len(problems)))
    return [replace(group, problem=problem) for problem, group in zip(problems, groups, strict=True)]


@dataclass(frozen=True, eq=False)
class _PlannedGroup:
    problem: Problem
    seed: int
    revealed: RevealedPart | None
    members: Sequence[Member]


def _members(problem: Problem, seed: int, sampling: Sampling) -> list[Member]:
    return [
        Member(Episode(problem, seed, sampling.trainer_state, branches=sampling.keep), seed, number)
        for number in range(sampling.group_size)
    ]


def _play_groups(
    groups: Sequence[_PlannedGroup], sampler: Sampler, env: Env, tokenizer: Tokenizer, sampling: Sampling
) -> list[Group]:
    """A group's prompt is what its first observations share. Where they differ, the rest begins each rollout."""
    episodes = [member.episode for group in groups for member in group.members]
    with under_way(env, episodes):
        openings = dict(zip(episodes, awaited(env.begin(episodes)), strict=True))
        for episode in episodes:
            if env.has_state(episode.problem):
                openings[episode] = with_hint(openings[episode], episode.problem.hint, tokenizer)
        prompts = [_shared_start(_first_observations(group.members, openings)) for group in groups]
        turns: list[PendingTurn] = []
        for group, prompt in zip(groups, prompts, strict=True):
            first_turns = _first_turns(group.members, prompt, openings)
            turns += [_after_revealed(turn, group.revealed, tokenizer.context) for turn in first_turns]
        ended = play(turns, sampler, env, tokenizer, sampling)

    unbegun = replace(Rollout.unsampled(as_tokens([])), weights_version=sampling.weights_version)
    for episode, opening in openings.items():
        if isinstance(opening, Verdict):
            ended[episode] = replace(unbegun, verdict=opening)
    return [
        Group(group.problem, prompt, tuple(ended[m.episode] for m in group.members), group.seed, group.revealed)
        for group, prompt in zip(groups, prompts, strict=True)
    ]


def _after_revealed(turn: PendingTurn, part: RevealedPart | None, context: int) -> PendingTurn:
    """Open a question's response with the revealed tokens, as far as they leave room in the context."""
    if part is None:
        return turn
    tokens = part.tokens[: context - len(turn.prompt) - 1]
    return replace(turn, so_far=replace(Rollout.unsampled(tokens), revealed=len(tokens)))


def _joined(parts: Sequence[Group]) -> Group:
    """Make one group of parts that were played one after another, and whose prompts may differ."""
    if len(parts) == 1:
        return parts[0]
    prompt = _shared_start([part.prompt for part in parts if len(part.prompt)])
    rollouts = []
    for part in parts:
        rest = Rollout.unsampled(part.prompt[len(prompt) :])
        rollouts += [replace(rest.followed_by(r), text=r.text) if len(r.tokens) else r for r in part.rollouts]
    return replace(parts[0], prompt=prompt, rollouts=tuple(rollouts))


def _shared_start(prompts: Sequence[Tokens]) -> Tokens:
    if not prompts:
        return as_tokens([])
    return prompts[0][: min(common_length(prompts[0], other) for other in prompts)]


def _first_observations(members: Sequence[Member], openings: dict[Episode, Reply]) -> list[Tokens]:
    replies = (openings[member.episode] for member in members)
    return [reply.tokens for reply in replies if isinstance(reply, Observation)]


def _first_turns(members: Sequence[Member], prompt: Tokens, openings: dict[Episode, Reply]) -> list[PendingTurn]:
    """Return one turn for each distinct first observation of a group."""
    by_opening: dict[tuple[bytes, TurnLimits], tuple[Observation, list[Member]]] = {}
    for member in members:
        opening = openings[member.episode]
        if isinstance(opening, Observation):
            _, equal = by_opening.setdefault((opening.tokens.tobytes(), opening.limits), (opening, []))
            equal.append(member)

    turns = []
    for opening, equal in by_opening.values():
        so_far = Rollout.unsampled(opening.tokens[len(prompt) :])
        turns.append(PendingTurn(equal, prompt, so_far, equal[0].first_seed, limits=opening.limits))
    return turns
