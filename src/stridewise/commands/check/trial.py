"""Try the reward on made-up responses, and a step on a few problems."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from stridewise.commands.check.report import CheckConfig, CheckReport
from stridewise.config.parts import TaskSettings
from stridewise.config.places import with_values
from stridewise.core.arrays import as_tokens
from stridewise.core.problems import Problem
from stridewise.core.tool_format import ToolCall
from stridewise.jobs.data import toolbox_for
from stridewise.jobs.reinforcement import build_trainer, library_for, method_inputs
from stridewise.jobs.samplers import SamplerChoice, services_for
from stridewise.tasks.envs.task import TaskEnv
from stridewise.tasks.graders.manager import Completion, RewardManager
from stridewise.trainer.metrics import why_no_signal
from stridewise.trainer.reward_failures import RewardFailures
from stridewise.utils import console
from stridewise.utils.errors import InputError

if TYPE_CHECKING:
    from stridewise.engine.model.source import ModelSource

TRIAL_GROUPS = 8


def try_reward(reward_manager: RewardManager, problems: Sequence[Problem], decisive: bool) -> list[str]:
    """Call the reward functions on responses that just state the gold answer. A model's own responses say more."""
    texts = [f"The answer is \\boxed{{{problem.answer}}}." for problem in problems]
    verdicts = reward_manager.judge(
        [Completion(p, t, False, False, as_tokens([0])) for p, t in zip(problems, texts, strict=True)]
    )
    if decisive:
        RewardFailures().count([[verdict] for verdict in verdicts], enough=True)
    failed = [verdict.detail for verdict in verdicts if verdict.reward is None]
    return (
        [f"The reward gave no score to {len(failed)} of {len(verdicts)} made-up responses: {failed[0]}"]
        if failed
        else []
    )


def try_tools(task: TaskSettings) -> tuple[str, ...]:
    """Load the tools, and start the sandbox. Only a model calls a user's function, since a call may have effects."""
    with closing(toolbox_for(task)) as toolbox:
        if "python" in task.tools.tools:
            running = toolbox.run(ToolCall("python", {"code": "6 * 7"}), "")
            if (result := running if isinstance(running, str) else running.result()) != "42":
                raise InputError(f"The python tool fails on 6 * 7. {result} Check tool_seconds and grading_memory_gb.")
        described = [schema["function"] for schema in toolbox.schemas]
    return tuple(f"{tool['name']}({', '.join(tool['parameters']['properties'])})" for tool in described)


def try_step(
    report: CheckReport,
    config: CheckConfig,
    source: "ModelSource",
    env: TaskEnv,
    first: Problem,
    sample: Sequence[Problem],
) -> CheckReport:
    """Run a real step on a few groups, whose update is thrown away with the model."""
    count = min(config.batches.prompts, TRIAL_GROUPS)
    console.note(f"Trying a step of {count} groups of {config.sampling.group_size} responses.")
    trial = with_values(config, {"prompts": count, "keep_uniform": True})
    inputs = method_inputs(trial, source, env, library_for(trial, sample), sample)
    with services_for(SamplerChoice.of(trial), inputs.sources) as services:
        result = build_trainer(trial, inputs, services=services).step(1)
    groups = result.groups
    metrics = result.metrics
    signal = round(count * (1 - float(metrics["uniform_groups"] or 0)))
    warnings = []
    if not signal:
        warnings.append(f"No group would teach anything. {why_no_signal(groups) if groups else ''}".strip())
    elif float(metrics["cut_off"] or 0) > 0.5:
        warnings.append("Most responses were cut off: raise --max-new-tokens.")
    if config.task.tools.tools:
        used = {name: float(value or 0) for name, value in metrics.items() if name.startswith("tools/")}
        report = replace(report, tool_format=env.tokenizer.tool_format.name, tool_metrics=used)
        if not used.get("tools/used"):
            warnings.append("No response called a tool. Ask for calls with --system-prompt, or teach them with sft.")
    if config.task.agent.agent:
        counts = {name: float(value or 0) for name, value in metrics.items() if name.startswith("agent/")}
        report = replace(report, tool_format=env.tokenizer.tool_format.name, tool_metrics=counts)
    tokenizer = source.tokenizer.hf
    # An environment or an agent has a prompt only in an episode.
    prompt = groups[0].prompt if env.has_state(first) else env.prompt(first)
    return replace(
        report.with_warnings(warnings),
        prompt=tokenizer.decode(prompt.tolist(), clean_up_tokenization_spaces=False),
        stop_tokens=tuple(tokenizer.decode([token]) for token in sorted(env.tokenizer.stop_ids)),
        groups=count,
        groups_with_signal=signal,
        reward=None if metrics["reward"] is None else float(metrics["reward"]),
        step_seconds=float(metrics["seconds"] or 0) * config.batches.prompts / count,
    )
