"""Load the tools and run calls. Whatever goes wrong with a call becomes a short result for the model.

A list or a dict goes back to the model as JSON, and any other value as text. A record's schema with the name of a tool
replaces that tool's own.
"""

import copy
import inspect
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from stridewise.core.tool_format import Schema, ToolCall
from stridewise.tasks.graders.code.sandbox import Sandbox
from stridewise.tasks.graders.settings import GradingSettings
from stridewise.tasks.tools.calculator import calculator
from stridewise.tasks.tools.calls import call_within
from stridewise.tasks.tools.interpreter import Interpreter, ProgramError
from stridewise.tasks.tools.results import Contents, Fault, Result
from stridewise.tasks.tools.settings import ToolSettings
from stridewise.utils.console import Warnings
from stridewise.utils.errors import InputError, RunError, brief, suggest
from stridewise.utils.machine import cores
from stridewise.utils.user_calls import TimedOut
from stridewise.utils.user_code import Spec, load_function, names_function

__all__ = ["Fault", "Toolbox"]

BUILT_IN = ("calculator", "python")


@dataclass(frozen=True)
class Tool:
    function: Callable[..., Any]
    pool: ThreadPoolExecutor | None = None
    """Each tool has its own threads, so that a slow one takes none from another. The calculator needs none."""
    is_users: bool = False


class Toolbox:
    def __init__(
        self, settings: ToolSettings, grading: GradingSettings, describe: Callable[[Callable[..., Any]], Schema]
    ) -> None:
        self.settings = settings
        self.describe = describe
        self.contents = Contents()
        self._warnings = Warnings()
        self._interpreter = Interpreter(Sandbox.of(grading, settings.tool_seconds))
        self._tools: dict[str, Tool] = {}
        for spec in settings.tools:
            tool = self._load(spec, grading.grading_workers or min(cores(), 8))
            if self._tools.setdefault(tool.function.__name__, tool) is not tool:
                raise InputError(f"Two tools have the name {tool.function.__name__}. Rename one, or leave it out.")
        self.names = tuple(self._tools)
        self.schemas = tuple(describe(tool.function) for tool in self._tools.values())

    def close(self) -> None:
        self._interpreter.cancelled.set()
        for tool in self._tools.values():
            if tool.pool:
                tool.pool.shutdown(wait=not tool.is_users, cancel_futures=True)

    def start(self, calls: Sequence[ToolCall], calls_so_far: int, example: str) -> list[str | Future[str]]:
        """Run the calls of a turn, but for those beyond the episode's limit."""
        refusal = f"{Fault.OVER_LIMIT.value}no calls are left. Give your answer."
        return [
            self.run(call, example) if number < self.settings.max_tool_calls else refusal
            for number, call in enumerate(calls, calls_so_far)
        ]

    def finished(self, call: ToolCall, running: str | Future[str]) -> Result:
        """Wait for a call that was started."""
        text = running if isinstance(running, str) else running.result()
        fault = next((fault for fault in Fault if text.startswith(fault.value)), None)
        return Result(text, self.contents.of(call, text), fault)

    def run(self, call: ToolCall, example: str) -> str | Future[str]:
        """Return the result, or start the call. `example` shows how a call is written."""
        if not call.name:
            return f"{Fault.MALFORMED.value}write a call as {example}"
        if not (tool := self._tools.get(call.name)):
            unknown = ValueError(f"Tool {call.name} not found.")  # in TRL's words
            return self._shown(call, Result.of_fault(Fault.UNKNOWN, f"you can call {', '.join(self.names)}.", unknown))
        try:
            inspect.signature(tool.function).bind(**call.arguments)
        except TypeError as error:
            return self._shown(call, Result.of_fault(Fault.MALFORMED, f"{call.name}: {error}."))
        return tool.pool.submit(self._answer, tool, call) if tool.pool else self._answer(tool, call)

    def _load(self, spec: Spec, sandboxes: int) -> Tool:
        if spec == "calculator":
            return Tool(calculator)
        if spec == "python":
            self._interpreter.sandbox.check()
            return Tool(self._interpreter.python, ThreadPoolExecutor(sandboxes))
        if isinstance(spec, str) and not names_function(spec):
            raise InputError(f"There is no tool '{spec}'. {suggest(spec, BUILT_IN)} Give your own as file.py:function.")
        function = load_function(spec)
        if not hasattr(function, "__name__") or inspect.isclass(function):
            raise InputError(f"The tool {spec} is not a function. Wrap it in one with type hints and a docstring.")
        return Tool(function, ThreadPoolExecutor(self.settings.tool_workers), is_users=True)

    def _answer(self, tool: Tool, call: ToolCall) -> str:
        return self._shown(call, self._result(tool, call))

    def _result(self, tool: Tool, call: ToolCall) -> Result:
        """A user's tool runs off the main thread, so even a KeyboardInterrupt is its own error."""
        seconds = self.settings.tool_seconds
        caught = BaseException if tool.is_users else Exception
        try:
            work = partial(tool.function, **copy.deepcopy(call.arguments))
            return Result.of_value(call_within(seconds, work) if tool.is_users else work())
        except TimedOut:
            result = Result.of_fault(Fault.TIME_OUTS, f"it took over {seconds:g} s.")
            cause = f"took over tool_seconds={seconds:g}"
        except ProgramError as error:
            return Result.of_fault(Fault.EXCEPTIONS, str(error))
        except RunError:
            raise
        except caught as error:
            described = f"{type(error).__name__}: {brief(error)}"
            result = Result.of_fault(Fault.EXCEPTIONS, described, error)
            cause = f"raised {described.rstrip('.')}"
        if tool.is_users:
            kind = call.name + cause.partition(":")[0]
            self._warnings.once(kind, f"The tool {call.name} {cause}. The model is told, and such calls are counted.")
        return result

    def _shown(self, call: ToolCall, result: Result) -> str:
        text = self._fitted(result.text)
        self.contents.remember(call, text, result)
        return text

    def _fitted(self, text: str) -> str:
        most = self.settings.tool_result_chars
        if len(text) > most:
            gap = f"\n[cut from {len(text)} characters]\n"
            end = (most - len(gap)) // 2
            text = text[: most - len(gap) - end] + gap + text[-end:]
        return re.sub("[\ud800-\udfff]", "\ufffd", text) if text.strip() else "(no output)"
