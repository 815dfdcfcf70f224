"""Messages are written once, with the command line's flags. A Python call rewords them to name its arguments."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

_RENAMED_FLAGS = {"from": "from_checkpoint"}
_RENAMED_COMMANDS = {"eval": "evaluate"}
_CHOICES = ("auto", "best", "builtin", "critiques", "grader", "grpo", "none", "self", "steps", "vllm")
"""The plain words that are a flag's value. Any other goes on with the sentence, as in "Give --model a folder"."""

_QUOTED = r"""(?<![^\s(\[{=])(?:'(?:\\.|[^\\\n]){0,400}?'|"(?:\\.|[^\\\n]){0,400}?")(?!\w)"""
_QUOTED_ERROR = r"\b[A-Z]\w*(?:Error|Exception|Exit): [^\n]*?(?=\. [A-Z]|\n|$)"
_WORD = r"""[^\s`'"]*[^\s`'".,;:)]"""
_FLAG = re.compile(
    rf"--set (?P<key>[\w.-]+)=(?P<setting>{_QUOTED}|{_WORD})"
    rf"|--(?P<name>[a-z]+(?:-[a-z]+)*)(?![\w/=-]|\.\w)(?P<rest> (?!--)(?:{_QUOTED}|{_WORD}))?"
)
_PARTS = re.compile(
    rf"{_QUOTED}|{_QUOTED_ERROR}|`(?P<code>[^`\n]*)`"
    r"|(?<![^\s(])(?P<flags>--[a-z]"
    rf"[\w-]*(?![\w/=-]|\.\w)(?: (?!--)(?:[\w.-]+=)?(?:{_QUOTED}|{_WORD}))?)"
    r"|(?P<command>(?:(?<=\bsame )|(?<=\bstudy's )|(?<=` ))command\b)"
)


@dataclass(frozen=True)
class PythonWording:
    """How one call spells what the command line spells with flags."""

    calls: Collection[str]
    arguments: Mapping[str, bool]
    """The names of the arguments that a message may mean, each with whether it is a switch."""
    in_settings: Collection[str] = ()
    """Those that this call takes only through `settings`."""

    def reworded(self, message: str, verbatim: Iterable[str] = ()) -> str:
        """Leave the `verbatim` texts as they are, and so anything in quotes and any flag that is not ours."""
        message = message.replace("\0", "\\x00")
        present = [text for text in verbatim if text and text in message]
        spans = [found.span() for text in present for found in re.finditer(re.escape(text), message)]

        def replacement(part: re.Match[str]) -> str:
            is_verbatim = any(start <= part.start() < end for start, end in spans)
            return part[0] if is_verbatim else self._part(part)

        return _joined(_PARTS.sub(replacement, message))

    def _part(self, part: re.Match[str]) -> str:
        if part["flags"]:
            return _FLAG.sub(self._argument, part["flags"], count=1)
        if part["code"]:
            return f"`{self._call(part['code'])}`"
        return "call" if part["command"] else part[0]

    def _call(self, code: str) -> str:
        """Turn `stridewise sft --teach critiques` into `stridewise.sft(teach="critiques")`."""
        if code.startswith("--"):
            return _joined(_FLAG.sub(self._argument, code))
        package = "stridewise." if code.startswith("stridewise ") else ""
        command, _, flags = code.removeprefix("stridewise ").partition(" ")
        name = _RENAMED_COMMANDS.get(command, command)
        if name not in self.calls or (flags and not flags.startswith("--")):
            return code
        return f"{package}{name}({_joined(_FLAG.sub(self._argument, flags))})" if flags else f"{package}{name}"

    def _argument(self, flag: re.Match[str]) -> str:
        if flag["key"]:
            return _setting(flag["key"], _literal(flag["setting"]))
        if flag["name"] == "set":
            return f"settings={{...}}{flag['rest'] or ''}"
        name = self._name_of(flag["name"])
        if not name:
            return flag[0]

        rest = flag["rest"] or ""
        value = "..."
        if self.arguments[name]:
            value = "True"
        elif _is_value(rest.strip()):
            value = _literal(rest.strip())
            rest = ""
        return (_setting(name, value) if name in self.in_settings else f"\0{name}={value}\0") + rest

    def _name_of(self, flag: str) -> str | None:
        """A flag that can be repeated is a list in Python, and its name is then a plural."""
        name = _RENAMED_FLAGS.get(flag, flag.replace("-", "_"))
        return next((known for known in (name, f"{name}s") if known in self.arguments), None)


def _is_value(word: str) -> bool:
    return word in _CHOICES or not re.fullmatch(r"[a-z-]*|\(.*", word)


def _literal(value: str) -> str:
    """Spell a value from the command line in Python. A placeholder, such as RANK, becomes an ellipsis."""
    if re.fullmatch(r"[A-Z]+", value):
        return "..."
    if value in ("true", "false"):
        return value.title()
    if re.fullmatch(r"""-?\d+(\.\d+)?(e[-+]?\d+)?|['"].*""", value):
        return value
    return json.dumps(value, ensure_ascii=False)


def _setting(name: str, value: str) -> str:
    return f'\0settings={{"{name}": {value}}}\0'


def _joined(text: str) -> str:
    """Put commas between neighbouring arguments, and neighbouring settings into one dict.

    Until then, each argument stands between two null characters.
    """
    text = text.replace("}\0 \0settings={", ", ")
    text = text.replace("\0 \0", ", ")
    text = text.replace("=...\0.", "=...")  # The ellipsis also ends the sentence.
    return text.replace("\0", "")
