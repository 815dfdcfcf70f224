"""Prints the settings page from the code: python docs/make_settings.py > docs/reference/settings.md"""

import json
import re

from stridewise.commands.setting_entries import setting_entries
from stridewise.methods.registry import PRESETS

INTRODUCTION = """\
# Settings

Give a setting in a recipe, as `--set key=value`, or in Python as `settings={"key": value}`. Common ones have flags.
`--set key=none` clears one that a recipe gave. `check`, `study` and `audit` take the settings of `train`.

Each setting is shown with its default, if it has one. Most entries are shortened; this command prints them whole:

```sh
stridewise settings loss
```
"""
MOST_NEEDED = """
    model data max_new_tokens temperature seed quantize
    eval_data steps prompts lr lora eval_every save_every
    method group_size loss.kl
    reward system_prompt chat_template_kwargs agent
""".split()  # noqa: SIM905
TOPICS = {
    "The settings that most runs need": (),
    "The model and its sampler": ("model", "sampler"),
    "Data": ("task.reading", "batches"),
    "Grading": ("task.grading",),
    "Tools, environments and agents": ("task",),
    "Training": ("length", "learner"),
    "Evaluating and saving": ("evaluation", "checkpoints", "records"),
    "Methods": ("method", "patterns", "teaching"),
    "`eval`": ("sets", "retrying"),
    "`audit`": ("audit",),
    "`study`": ("",),
}
"""Each section, with the parts of a config that it holds. A setting is in the first section that fits it."""
LONGEST_DEFAULT = 40


def topic_of(entry):
    if entry.name in MOST_NEEDED:
        return next(iter(TOPICS))
    return next(title for title, parts in TOPICS.items() if ".".join(entry.path).startswith(parts))


def commands_of(entry):
    """The introduction says that `audit` takes the settings of `train`."""
    return tuple(command for command in entry.meanings if command != "audit" or "train" not in entry.meanings)


def shortened(description):
    """Keep the first sentence, and any that explains the default."""
    first, *others = re.split(r"(?<=\.) ", description.removesuffix(" The default is none."))
    return " ".join([first, *(sentence for sentence in others if re.search(r"\b(default|Unset)\b", sentence))])


def line(entry):
    usual = next(iter(entry.meanings.values()))
    text = usual.description if entry.name in MOST_NEEDED else shortened(usual.description)
    if usual.default:  # It stands beside the name.
        text = re.sub(r" \(the default\)|, the default(?=\))", "", text)
    for command in commands_of(entry):
        if (default := entry.meanings[command].default) != usual.default:
            text += f" In `{command}` the default is `{default}`."
    if usual.default and len(usual.default) > LONGEST_DEFAULT:
        return f"- `{entry.name}`: {text} It has a long default."
    return f"- `{entry.name}={usual.default}`: {text}" if usual.default else f"- `{entry.name}`: {text}"


def section(title, entries):
    lists = {}
    for entry in entries:
        lists.setdefault(commands_of(entry), []).append(line(entry))
    paragraphs = [f"## {title}"]
    for commands, lines in lists.items():
        named = ", ".join(f"`{command}`" for command in commands)
        if named != title:
            paragraphs.append(f"For {named}:")
        paragraphs.append("\n".join(lines))
    return "\n\n".join(paragraphs)


def presets():
    lines = [
        "## What each method sets",
        "",
        "A method takes the `credit` of its own name, unless it is listed with another.",
        "",
    ]
    for name, values in PRESETS.items():
        assignments = [
            f"`{key}={json.dumps(value)}`" for key, value in values.items() if (key, value) != ("credit", name)
        ]
        if assignments:
            lines.append(f"- `{name}`: {', '.join(assignments)}")
    return "\n".join(lines)


def page():
    entries = setting_entries()
    entries.sort(key=lambda entry: MOST_NEEDED.index(entry.name) if entry.name in MOST_NEEDED else len(MOST_NEEDED))
    sections = [section(title, [entry for entry in entries if topic_of(entry) == title]) for title in TOPICS]
    return INTRODUCTION + "\n" + "\n\n".join([*sections, presets()]) + "\n"


if __name__ == "__main__":
    print(page(), end="")
