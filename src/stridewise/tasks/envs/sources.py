"""Find the environment that the user names as data, and list its problems.

Unless their seeds are numbered, as in `babyai:GoToLocal#0-99`, BabyAI's levels have 20,000 for training and 500 held
out.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stridewise.core.problems import Message, Problem
from stridewise.tasks.data.problems import ProblemSet
from stridewise.tasks.data.readers.cells import Reading
from stridewise.tasks.envs.agentgym_dialects import dialect_named
from stridewise.tasks.envs.alfworld_games import games_in, holds_games
from stridewise.tasks.envs.factory_records import FactoryRecord
from stridewise.tasks.envs.failures import Failure
from stridewise.tasks.envs.workers import EnvSpec, EnvWorkers
from stridewise.utils.errors import InputError, brief
from stridewise.utils.pickling import pickled
from stridewise.utils.user_code import ScriptObject, Spec

LEVEL = "GoToLocal"
TRAINING_SEEDS, HELD_OUT_SEEDS = range(20_000), range(1_000_000, 1_000_500)
MOST_NUMBERS = 1_000_000

_BABYAI = re.compile(r"babyai(?::(?P<levels>[^#]*))?(?:#(?P<numbers>.*))?", re.IGNORECASE)
_AGENTGYM = re.compile(r"(?:(?P<name>[\w-]+)=)?(?P<address>https?://[^#]*)(?:#(?P<numbers>.*))?")
_OPENENV = re.compile(r"(?:openenv=|(?=wss?://))(?P<address>[^#]*)(?:#(?P<numbers>.*))?", re.IGNORECASE)
_CLASS = re.compile(r"(?P<file>.+\.py)(?::(?P<name>\w*))?")


@dataclass(frozen=True)
class _Listing:
    name: str
    spec: EnvSpec
    tasks: Sequence[tuple[str, Any, str | None]] | None
    """Each is a problem's name, argument of `reset` and subject. This is None if the environment lists its own."""


def is_environment(source: Spec) -> bool:
    if isinstance(source, ScriptObject):
        return callable(source.value)
    return any(kind.fullmatch(source) for kind in (_BABYAI, _OPENENV, _AGENTGYM, _CLASS)) or holds_games(source)


def maker_of(problem: Problem) -> EnvSpec | FactoryRecord | None:
    """Return what names the problem's environment, or None for a question."""
    maker = problem.grading.get("world")
    return maker if isinstance(maker, EnvSpec | FactoryRecord) else None


def list_env_problems(source: Spec, reading: Reading, seconds: float, needs_expert: bool = False) -> ProblemSet:
    """Construct the environment once, so that a missing library, broken class or silent server shows at the start."""
    listing = _listing(source, reading)
    with closing(EnvWorkers(listing.spec, seconds)) as workers:
        [worker] = workers.take(1)

        def ask(*call: object) -> Any:
            [value] = workers.ask([(worker, call)])
            if isinstance(value, Failure):
                raise InputError(value.cause if value.for_user else f"{source} failed: {value.cause}. Fix its code.")
            return value

        methods, tasks = ask("methods"), listing.tasks
        if missing := [name for name in ("problems", "reset", "step")[tasks is not None :] if name not in methods]:
            raise InputError(
                f"{source} has no method '{missing[0]}'. An environment has problems(held_out), reset(problem) and "
                "step(action). Give a class that was written for TRL as environment_factory."
            )
        if needs_expert and "expert" not in methods:
            raise InputError(
                f"{source} has no expert to imitate. Give sft a run with won episodes, or an environment with expert()."
            )
        if tasks is None:
            tasks = [(f"{listing.name} {json.dumps(t)}", t, None) for t in ask("problems", bool(reading.held_out))]
    if not tasks:
        raise InputError(f"{source} has no {'held-out ' * bool(reading.held_out)}problems. Let problems() list some.")
    spec = replace(listing.spec, offers_snapshots={"snapshot", "restore"} <= set(methods))
    problems = [
        Problem(name[:200], (Message("user", name),), "", "world", {"world": spec, "task": task}, subject=subject)
        for name, task, subject in tasks
    ]
    return ProblemSet(listing.name, problems, hashlib.sha256(json.dumps([t[0] for t in tasks]).encode()).hexdigest())


def _listing(source: Spec, reading: Reading) -> _Listing:
    if isinstance(source, ScriptObject):
        return _Listing(source.name, EnvSpec(source.name, pickled=_pickled_class(source)), None)
    if found := _OPENENV.fullmatch(source):
        address = re.sub("^http", "ws", found["address"])
        if not address.startswith(("ws://", "wss://")):
            raise InputError(f"{source} has no server's address. Write it as openenv=ws://HOST:PORT#0-199.")
        numbers = _numbers(source, found["numbers"] or "")
        spec = EnvSpec("stridewise.tasks.envs.openenv:OpenEnv", (address,), has_sessions=True)
        return _Listing(f"openenv#{found['numbers']}", spec, [(f"openenv {n}", n, None) for n in numbers])
    if found := _BABYAI.fullmatch(source):
        levels = tuple(dict.fromkeys(level.strip() for level in (found["levels"] or LEVEL).split(",")))
        usual = HELD_OUT_SEEDS if reading.held_out else TRAINING_SEEDS
        seeds = usual if found["numbers"] is None else _numbers(source, found["numbers"])
        pairs = ((levels[seed % len(levels)], seed) for seed in seeds)
        tasks = [(f"BabyAI {level} {seed}", [level, seed], level if levels[1:] else None) for level, seed in pairs]
        return _Listing(source, EnvSpec("stridewise.tasks.envs.babyai:BabyAI", levels), tasks)
    if found := _AGENTGYM.fullmatch(source):
        if not found["name"]:
            raise InputError(
                f"{source}: an address is read as an AgentGym server, which needs a name and its problems' numbers, "
                f"as in webshop={found['address']}#0-199. To read a file from the web, download it first."
            )
        name = dialect_named(found["name"])
        numbers = _numbers(source, found["numbers"] or "")
        spec = EnvSpec("stridewise.tasks.envs.agentgym:AgentGym", (name, found["address"]))
        return _Listing(f"{name}#{found['numbers']}", spec, [(f"{name} {n}", n, None) for n in numbers])
    if found := _CLASS.fullmatch(source):
        if not found["name"]:
            raise InputError(f"{source} does not name an environment. Write it as {found['file']}:Class.")
        return _Listing(found["name"], EnvSpec(source), None)
    games = games_in(Path(source).expanduser(), reading)
    listed = [(f"ALFWorld {game.name}", str(game.file), game.kind) for game in games]
    return _Listing(Path(source).resolve().name, EnvSpec("stridewise.tasks.envs.alfworld:ALFWorld"), listed)


def _pickled_class(source: ScriptObject) -> bytes:
    try:
        return pickled(source.value)
    except Exception as error:
        raise InputError(
            f"The environment {source.name} cannot be sent to its episodes' processes: {brief(error)}. "
            "Let it open its files and clients in __init__, or give it as file.py:Class."
        ) from None


def _numbers(source: str, text: str) -> range:
    found = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", text)
    numbers = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
    if not 0 < len(numbers) <= MOST_NUMBERS:
        raise InputError(
            f"{source} must end in the numbers of its first and last problem, as in #0-199, and at most "
            f"{MOST_NUMBERS:,} of them."
        )
    return numbers
