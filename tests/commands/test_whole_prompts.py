"""All that a record says reaches the model, or the record is refused."""

import copy
import datetime
import json
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest
import tiny
import tooling
from tooling import call, play, tool_env

import stridewise
from stridewise import InputError
from stridewise.core.problems import Message, Problem
from stridewise.core.tool_format import ToolCall
from stridewise.engine.model.tokenizer import HfTokenizer
from stridewise.tasks.data.conversations import hashed_extras, read_messages
from stridewise.tasks.data.demonstrations import from_records
from stridewise.tasks.data.problems import DataSettings
from stridewise.tasks.data.prompts import system_turn
from stridewise.tasks.envs.question import QuestionEnv

TOOL = {"type": "function", "function": {"name": "count", "description": "Count them.", "parameters": {}}}
CALL = {"name": "count", "arguments": {"of": "geese"}}
GLM_STOPS = ["<|user|>", "<|observation|>"]


def turn(role, content="", **fields):
    return {"role": role, "content": content, **fields}


USER = turn("user", "How many?")
CALLING = turn("assistant", tool_calls=[{"type": "function", "function": CALL}])


def tokenizer_with(template, stops=(), lacking=(), kwargs=None, **options):
    from transformers import LlamaConfig

    hf = copy.deepcopy(tooling.tokenizer().hf)
    hf.chat_template = template
    hf.add_tokens(list(stops), special_tokens=True)
    config = LlamaConfig(vocab_size=len(hf), eos_token_id=hf.convert_tokens_to_ids(list(stops)) or None)
    hf.add_tokens(list(lacking))
    return HfTokenizer(hf, config, None, kwargs or {}, **options)


def problem(*turns, **columns):
    return Problem("line 1", read_messages(list(turns)), "1", columns=columns)


def shown(tokenizer, asked, system_prompt=None):
    env = QuestionEnv(tokenizer, None, system_prompt)
    for _, fault in env.prompt_faults([asked]):
        raise InputError(fault)
    return tokenizer.hf.decode(env.prompt(asked))


def examples(tmp_path, tokenizer, record):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    [lesson] = from_records(str(tmp_path / "a.jsonl"), DataSettings())
    if isinstance(lesson, Exception):
        raise InputError(str(lesson))
    return lesson.examples(tokenizer, None)


def trained(tmp_path, tokenizer, *turns, **columns):
    groups = examples(tmp_path, tokenizer, {"messages": turns, **columns})
    return [tokenizer.hf.decode(r.tokens[r.mask]) for group in groups for r in group.rollouts]


def families():
    """Name one published template for each model family."""
    trl = find_spec("trl")
    files = (Path(trl.origin).parent / "chat_templates").glob("*.jinja") if trl else ()
    first_of_family = {re.match(r"[a-z]+", file.stem)[0]: file.stem for file in sorted(files, reverse=True)}
    names = {*first_of_family.values(), "qwen3", "qwen3_5_think", "llama3_2", "gemma4"} if trl else set()
    return sorted(names - {"idefics2", "smolvlm", "llava_next"})  # These need a vision model.


@pytest.mark.parametrize("name", families())
def test_no_published_template_loses_a_turn(tmp_path, name):
    tokenizer = tokenizer_with(tooling.published(name))
    turns = [
        turn("user", ' Count the "birds".\n'),
        turn("function_call", json.dumps(CALL)),
        turn("tool_response", 'Seven "grey"\nones'),
        turn("assistant", "A flock"),
        turn("user", "Sure?"),
        turn("assistant", "<think>Easy.</think>Quite"),
        turn("user", "And now?"),
    ]
    text = shown(tokenizer, problem(*turns))
    assert all(word in text for word in ("birds", "geese", "grey", "A flock", "Quite", "And now?"))
    [calls, last] = trained(tmp_path, tokenizer, *turns, turn("assistant", "None"), tools=[TOOL])
    assert "geese" in calls and "grey" not in calls and "None" in last

    instructed = problem(turn("developer", "In dozens."), USER)
    if name == "gemma":  # It has no system turn.
        with pytest.raises(InputError, match="refuses"):
            shown(tokenizer, instructed, "Be brief.")
    else:
        text = shown(tokenizer, instructed, "Be brief.")
        assert "Be brief." in text and "In dozens." in text
    with suppress(InputError):
        assert "Psst." in shown(tokenizer, problem(USER, turn("critic", "Psst."), USER))


@pytest.mark.parametrize(("name", "role"), [("qwen3", "system"), ("qwen3_5_think", "system"), ("gptoss", "developer")])
def test_a_developer_turn_gets_the_role_that_the_template_knows(name, role):
    tokenizer = tooling.tokenizer(name)
    expected = tokenizer.hf.apply_chat_template([turn(role, "Hi."), USER], tokenize=False, add_generation_prompt=True)
    assert shown(tokenizer, problem(turn("developer", "Hi."), USER)) == expected


@pytest.mark.parametrize(
    ("template", "turns", "said"),
    [
        ("qwen3", [turn("critic", "How many?"), USER], "role 'critic'"),
        ("qwen3_vl", [USER, turn("assistant", "4"), turn("system", "4"), USER], "role 'system'"),
        ("llama3_2", [USER, CALLING | {"content": "Let me see."}, turn("tool", "4")], "role 'assistant'"),
        ("{{ messages[0].content[:40] }}", [turn("user", "so " * 20 + "what?")], "role 'user'"),
    ],
)
def test_a_lost_turn_is_refused_even_if_its_words_stand_elsewhere(template, turns, said):
    tokenizer = tokenizer_with(template if "{" in template else tooling.published(template))
    with pytest.raises(InputError, match=f"leaves out .* {said}"):
        shown(tokenizer, problem(*turns))


@pytest.mark.parametrize("command", ["train", "eval", "check", "sft"])
def test_every_command_refuses_a_lost_turn_in_any_record(cli, tmp_path, command):
    template = "{% for m in messages if m.role != 'critic' %}{{ m.content }} {% endfor %}"
    model = tiny.save_model(tmp_path / "model", template=template)
    (model / "model.safetensors").write_bytes(b"")
    prompts = [[turn("user", "say 1")]] * 3 + [[turn("critic", "now"), turn("user", "say 1")]]
    data = tmp_path / "d.jsonl"
    data.write_text("".join(json.dumps({"prompt": prompt, "answer": "1"}) + "\n" for prompt in prompts))
    more = ("--steps", 1, "--out", tmp_path / "run") if command in ("train", "sft") else ()
    code, out, err = cli(command, "--model", model, "--data", data, *more)
    assert code != 0
    assert "line 4: the chat template leaves out" in " ".join((out + err).split())


def test_a_turns_other_fields_reach_the_template_or_are_named(capsys):
    tokenizer = tokenizer_with("{% for m in messages %}{{ m.name }}: {{ m.content }}{% endfor %}")
    assert shown(tokenizer, problem(USER | {"name": "Ada", "mood": "calm", "weight": 0})) == "Ada: How many?"
    [warning] = [line for line in capsys.readouterr().err.splitlines() if "field" in line]
    assert "'mood'" in warning


def test_a_records_template_arguments_frame_every_turn_in_train_and_sft(tmp_path):
    tokenizer = tooling.tokenizer("qwen3", enable_thinking=True)
    columns = {"chat_template_kwargs": {"enable_thinking": False, "padding": None}}
    said = [call("calculator", expression="6 * 7"), "42"]
    with tool_env(tokenizer, tools=["calculator"], reward=lambda completions: [1.0]) as env:
        group = play(env, said, problem(USER, **columns))
        tools = list(env.questions.toolbox.schemas)
    [rollout] = group.rollouts
    for part in group.prompt, rollout.tokens[~rollout.mask]:
        assert tokenizer.hf.decode(part).endswith("assistant\n<think>\n\n</think>\n\n")

    calling = turn("assistant", tool_calls=[ToolCall("calculator", {"expression": "6 * 7"}).as_json()])
    turns = [USER, calling, turn("tool", "42"), turn("assistant", "42")]
    [example] = examples(tmp_path, tokenizer, {"messages": turns, "tools": tools, **columns})
    assert example.prompt.tolist() == group.prompt.tolist()
    assert example.rollouts[0].tokens.tolist() == rollout.tokens.tolist()


def test_only_what_a_release_hashed_and_template_arguments_count_in_the_hash():
    assert hashed_extras(problem(USER | {"name": "Ada"}, chat_template_kwargs={"a": None}), "tools") == []
    assert hashed_extras(problem(USER, chat_template_kwargs='{"a": 1}'), "tools") == [(), {}, [("a", 1)]]
    called = problem(USER | {"mood": "calm"}, CALLING, turn("tool", "4", name="count"), tools=[TOOL])
    turns = {0: {}, 1: {"tool_calls": CALLING["tool_calls"]}, 2: {"name": "count"}}
    assert hashed_extras(called, "tools") == [(TOOL,), turns]


def test_a_key_that_the_template_never_reads_is_refused():
    qwen = tooling.published("qwen3_training")
    tokenizer = tokenizer_with(qwen, kwargs={"enable_think": False, "tokenize": True})
    assert tokenizer.template.unread_kwargs == ["enable_think", "tokenize"]
    assert shown(tokenizer, problem(USER)).endswith("assistant\n")  # A stored run with such keys goes on.
    with pytest.raises(InputError, match="Did you mean 'enable_thinking'"):
        tokenizer.template.refuse_unread_kwargs()
    with pytest.raises(InputError, match="Did you mean 'enable_thinking'"):
        shown(tokenizer, problem(USER, chat_template_kwargs={"enable_thinkin": 0}))
    with pytest.raises(InputError, match="no chat template applies"):
        shown(tokenizer_with(None), problem(USER, chat_template_kwargs={"enable_thinking": False}))


@pytest.mark.parametrize(("name", "date"), [("llama3_2", "%d %b %Y"), ("gptoss", "%Y-%m-%d")])
def test_the_templates_clock_shows_the_given_day(name, date):
    day = datetime.date(2001, 2, 3)
    tokenizer = tokenizer_with(tooling.published(name), today=day)
    now = tokenizer.hf.apply_chat_template([USER], tokenize=False, add_generation_prompt=True)
    assert tokenizer.template.reads_clock
    assert shown(tokenizer, problem(USER)) == now.replace(datetime.date.today().strftime(date), day.strftime(date))
    assert tokenizer.hf.chat_template == tooling.published(name)


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 0.0}, {"train": False}, {"loss_mask": 0}, {"masked": True}])
def test_a_marked_turn_is_read_but_carries_no_loss(tmp_path, mark):
    tokenizer = tooling.tokenizer("qwen2_5")
    turns = [USER, CALLING | mark, turn("tool", "4"), turn("assistant", "Four")]
    assert trained(tmp_path, tokenizer, *turns) == ["Four<|im_end|>"]
    assert "geese" in tokenizer.decode(examples(tmp_path, tokenizer, {"messages": turns})[0].rollouts[0].tokens)
    chat = [USER, turn("assistant", "A"), USER, turn("assistant", "B", weight=1), USER, turn("assistant", "C", **mark)]
    assert trained(tmp_path, tokenizer, *chat) == ["A<|im_end|>", "B<|im_end|>"]
    assert trained(tmp_path, tokenizer, USER, turn("assistant", "A", **mark)) == []


@pytest.mark.parametrize(
    ("turns", "columns", "said"),
    [
        ([USER, turn("assistant", "A", weight=0.5)], {}, "Write 0 or 1"),
        ([USER, turn("assistant", "A", weight=1, train=False)], {}, "disagree"),
        ([USER | {"train": True}, turn("assistant", "A")], {}, "only the assistant's"),
        ([USER, turn("assistant", "A")], {"loss_mask": [0, 1]}, "whole record"),
        ([USER, turn("assistant", "A", thinking="So")], {"chat_template_kwargs": {"enable_thinking": False}}, "off"),
    ],
)
def test_sft_refuses_what_it_cannot_honour(tmp_path, turns, columns, said):
    with pytest.raises(InputError, match=said):
        trained(tmp_path, tooling.tokenizer("qwen3"), *turns, **columns)


def test_sft_shows_the_system_and_history_columns_and_restores_latex(tmp_path):
    tokenizer = tooling.tokenizer()
    record = {"system": "Be brief.", "history": [["Hi", "Hello"]], "instruction": "Halve 1.", "output": "\frac12"}
    [example] = examples(tmp_path, tokenizer, record)
    turns = [turn("system", "Be brief."), turn("user", "Hi"), turn("assistant", "Hello"), turn("user", "Halve 1.")]
    expected = tokenizer.hf.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    assert tokenizer.decode(example.prompt) == expected
    assert tokenizer.decode(example.rollouts[0].tokens) == "\\frac12"


def test_one_word_in_a_system_column_is_a_label():
    assert list(map(system_turn, ["metric", "métrique", "公制", "请简短回答", None])) == ["", "", "", "请简短回答", ""]


def glm():
    tokenizer = tokenizer_with(tooling.published("glm4moe"), GLM_STOPS)
    pytest.importorskip("trl.chat_template_utils").add_response_schema(tokenizer.hf)
    return tokenizer


def test_glm_is_taught_the_tokens_that_open_the_next_turn(tmp_path):
    tokenizer = glm()
    turns = [USER, CALLING, turn("tool", "4"), turn("assistant", "Four")]
    [example] = examples(tmp_path, tokenizer, {"messages": turns, "tools": [TOOL]})
    [rollout] = example.rollouts
    rendered = tokenizer.hf.apply_chat_template(turns, tools=[TOOL], tokenize=False)
    assert tokenizer.hf.decode([*example.prompt, *rollout.tokens]) == f"{rendered}<|user|>"
    assert "</tool_call><|observation|>" in tokenizer.hf.decode(rollout.tokens[rollout.mask])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "glm4moe", "smollm2"])
@pytest.mark.parametrize("text", ["a </tool_call> b", "</tool_call>\n<tool_call>", "<think></think>", "</parameter> x"])
def test_an_argument_may_spell_a_tag(tmp_path, name, text):
    tokenizer = glm() if name == "glm4moe" else tooling.tokenizer(name)
    calls = [ToolCall("count", {"of": text, "by": "twos"})] * 2
    calling = turn("assistant", tool_calls=[each.as_json() for each in calls])
    [example] = examples(tmp_path, tokenizer, {"messages": [USER, calling], "tools": [TOOL]})
    assert tokenizer.tool_format.parse(example.rollouts[0].tokens, False, [TOOL])[1] == calls


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ('{"name": "Jupiter", "rank": 1}', []),
        ('{"name": "Jupiter"}', []),
        ('{"name": "GPT-2", "parameters": 1500000000}', []),
        ('{"name": "count", "length": 5}', []),
        ('{"name": "Io"}\n{"name": "Europa"}', []),
        ('{"name": "Jupiter"} is the answer.', []),
        ('{"name": "count"}', [ToolCall("count")]),
        ('{"name": "weigh", "parameters": {}}', [ToolCall("weigh")]),
        ('{"name": "count", "parameters": {"of": ', [ToolCall()]),
        ('<|python_tag|>{"name": "weigh"}', [ToolCall("weigh")]),
        ('<think>So.</think>\n\n{"name": "count", "parameters": {}}', [ToolCall("count")]),
    ],
)
def test_a_json_answer_is_no_call(text, calls):
    tokenizer = tooling.tokenizer("llama3_2")
    assert tokenizer.tool_format.parse(tokenizer.complete(text)[0], False, [TOOL])[1] == calls


def test_a_token_that_the_embedding_lacks_is_refused_in_data_and_spelt_in_results(tmp_path):
    tokenizer = tokenizer_with(tooling.published("qwen3"), lacking=["plan!"])
    with pytest.raises(InputError, match=r"'plan!'.*embedding"):
        shown(tokenizer, problem(turn("user", "A plan!")))
    with pytest.raises(InputError, match=r"'plan!'.*embedding"):
        trained(tmp_path, tokenizer, USER, turn("assistant", "A plan!"))
    result = tokenizer.tool_format.encode_results(tokenizer.complete("")[0], ["count"], ["A plan!"])
    observation = tokenizer.render([Message("user", "A plan!")])
    for tokens in result, observation:
        assert tokens.max() < len(tokenizer.token_bytes) and "A plan!" in tokenizer.decode(tokens)


def test_a_new_run_refuses_an_unread_key(tiny_model, tiny_data, tmp_path):
    settings = {"chat_template_kwargs.enable_think": False}
    with pytest.raises(InputError, match="never reads"):
        stridewise.sft(model=tiny_model, data=tiny_data, out=tmp_path / "run", steps=1, settings=settings)
