import ast
import importlib
import json
import operator
import re
import runpy
import shlex
from pathlib import Path

import pytest

import stridewise
from stridewise.cli.main import application
from stridewise.config.configs import AuditConfig, EvalConfig, SftConfig, TrainConfig, VerifyConfig
from stridewise.config.places import fields_of, values_of
from stridewise.config.resolve import resolve
from stridewise.jobs.study_plan import StudySettings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")), *sorted((ROOT / "recipes").rglob("README.md"))]
SETTINGS = ROOT / "docs/reference/settings.md"
CONFIGS = {
    "train": TrainConfig,
    "sft": SftConfig,
    "eval": EvalConfig,
    "verify": VerifyConfig,
    "audit": AuditConfig,
    "study": StudySettings,
}


def listed_settings():
    """Read the page as a user does. Yield each entry's name, and its stated default for each command that takes it."""
    commands = []
    for line in SETTINGS.read_text().partition("## What each method sets")[0].splitlines():
        if line.startswith(("For `", "## `")):
            commands = re.findall(r"`(\w+)`", line)
            commands += ["audit"] * ("train" in commands)
        elif entry := re.match(r"- `([\w.]+)(?:=(.*?))?`: ", line):
            defaults = dict.fromkeys(commands, "long" if "a long default" in line else entry[2])
            yield entry[1], defaults | dict(re.findall(r"In `(\w+)` the default is `(.*?)`", line))


def anchors_of(page):
    """The anchors that GitHub gives the headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_settings_page_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "make_settings.py"))["page"]()
    assert SETTINGS.read_text() == page, "run: python docs/make_settings.py > docs/reference/settings.md"


def test_the_settings_page_lists_each_setting_once_and_opens_with_twenty():
    names = [name for name, _ in listed_settings()]
    assert sorted(names) == sorted({name for config in CONFIGS.values() for name, _ in fields_of(config)})
    assert SETTINGS.read_text().split("\n## ")[1].count("\n- ") == 20


@pytest.mark.parametrize("command", CONFIGS)
def test_a_command_has_the_settings_and_defaults_that_the_page_states(command):
    required = {"out": "folder"} if command == "study" else {"model": "model", "data": "problems.csv"}
    actual = values_of(resolve(CONFIGS[command], required))
    stated = {name: defaults[command] for name, defaults in listed_settings() if command in defaults}
    assert stated.keys() == actual.keys()
    for name in stated.keys() - required.keys():
        if stated[name] is None:
            assert actual[name] in (None, [], {}), name
        elif stated[name] == "long":
            assert len(actual[name]) > 30, name
        else:
            assert json.loads(stated[name]) == actual[name], name


def test_the_command_settings_prints_whole_entries(cli):
    code, printed, _ = cli("settings", "Mask-Cut")
    assert (code, printed.splitlines()[0]) == (0, "loss.mask_cut_off = false  (train, audit)")
    assert dict(fields_of(TrainConfig))["loss.mask_cut_off"].description in " ".join(printed.split())
    assert "lr = 1e-05  (sft)" in cli("settings")[1].splitlines()
    code, _, error = cli("settings", "num_generations")
    assert code == 2 and "Did you mean 'group_size'?" in error


def test_links_lead_to_files_and_headings_that_exist():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for link, file, anchor in re.findall(r"\]\((([\w./-]*)(?:#([\w-]+))?)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.relative_to(ROOT)} links to {link}")
    assert not broken, "\n".join(broken)


def test_the_pages_that_code_and_recipes_name_exist():
    for folder in ("src", "recipes", "examples", "benchmarks"):
        for file in [*(ROOT / folder).rglob("*.py"), *(ROOT / folder).rglob("*.toml")]:
            for page in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text()):
                assert (ROOT / page).exists(), f"{file} names {page}"


def test_every_public_name_is_documented():
    page = (ROOT / "docs/reference/python.md").read_text()
    assert [name for name in stridewise.__all__ if not re.search(rf"`{name}\b", page)] == []


def test_every_command_in_the_docs_has_flags_and_files_that_exist():
    commands = application().commands
    for page in PAGES:
        for line in re.findall(r"^stridewise .*", page.read_text().replace("\\\n", " "), re.MULTILINE):
            _, name, *arguments = shlex.split(line.replace("$METHODS", ""), comments=True)
            assert commands[name].make_context(name, list(arguments)).params, line
            for file in re.findall(r"\b(?:examples|recipes)/[\w./-]+", line):
                assert (ROOT / file).exists(), line


def test_recipes_and_examples_import_nothing_private():
    public = {"stridewise", *(f"stridewise.{name}" for name in stridewise.__all__)}
    for file in [*(ROOT / "recipes").rglob("*.py"), *(ROOT / "examples").rglob("*.py")]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = {prefix + alias.name for alias in node.names}
                assert {name for name in names if name.startswith("stridewise")} <= public, file


def test_each_call_that_the_architecture_names_is_in_the_file_that_it_links():
    links = re.findall(r"\[`([\w.]+)`\]\(\.\./src/([\w/]+)\.py\)", (ROOT / "docs/architecture.md").read_text())
    assert len(links) > 20
    for name, module in links:
        assert callable(operator.attrgetter(name)(importlib.import_module(module.replace("/", "."))))
