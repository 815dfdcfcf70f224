"""An episode's ids are those of the template's own rendering, in `train` and in `sft`."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
import tooling
from tooling import PROBLEM, call, play, tool_env

from stridewise.core.problems import Message
from stridewise.core.tool_format import ToolCall
from stridewise.engine.model.tool_format import HfToolFormat
from stridewise.tasks.data.demonstrations import from_records
from stridewise.tasks.data.problems import DataSettings

USER = {"role": "user", "content": PROBLEM.question}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Look outside.", "parameters": {}}}
NATIVE = ["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_5_think", "qwen3_coder", "llama3_1", "llama3_2"]


def echo(text: str, times: int = 1) -> str:
    """Repeat a text.

    Args:
        text: The text.
        times: How often.
    """
    return text * times


def calling(*texts, **fields):
    """Make a turn with a call for each text, and the results."""
    calls = [ToolCall("echo", {"text": text, "times": 2}).as_json() for text in texts]
    results = [{"role": "tool", "name": "echo", "content": text * 2} for text in texts]
    return [{"role": "assistant", "content": "", "tool_calls": calls, **fields}, *results]


def conversation(name):
    thought = {"reasoning_content": "Let me see."} if name in ("qwen3", "qwen3_5_think") else {}
    parallel = ["so."] if "llama" in name else ["so.", 'a "b"\nc']  # Llama's template refuses to render two calls.
    answer = {"role": "assistant", "content": "\\boxed{42}", **thought}
    return [USER, *calling("-é.", **thought), *calling(*parallel, **thought), answer]


def rendered(tokenizer, messages, tools, prompting=False):
    return tokenizer.hf.apply_chat_template(messages, tools=tools, add_generation_prompt=prompting, tokenize=False)


def turns_of(tokenizer, messages, tools):
    """Cut the assistant's turns out of the template's own text."""
    for place in (place for place, message in enumerate(messages) if message["role"] == "assistant"):
        before = rendered(tokenizer, messages[:place], tools, True)
        yield rendered(tokenizer, messages[: place + 1], tools).removeprefix(before).rstrip("\n")


def ids(group):
    return [*group.prompt.tolist(), *group.rollouts[0].tokens.tolist()]


def taught(tmp_path, tokenizer, record, tools=()):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    [lesson] = from_records(str(tmp_path / "a.jsonl"), DataSettings())
    return lesson.examples(tokenizer, None, tools)


@pytest.mark.parametrize("name", NATIVE)
def test_an_episode_has_the_ids_of_the_templates_own_rendering(tmp_path, name):
    tokenizer, messages = tooling.tokenizer(name), conversation(name)
    turns = list(turns_of(tokenizer, messages, [echo]))
    with tool_env(tokenizer, tools=[echo], reward=lambda completions: [1.0]) as env:
        group = play(env, turns)
    [rollout] = group.rollouts
    expected = tokenizer.encode(rendered(tokenizer, messages, [echo]).rstrip("\n")).tolist()
    assert ids(group) == expected
    assert tokenizer.hf.decode(rollout.tokens[rollout.mask]) == "".join(turns)

    [example] = taught(tmp_path, tokenizer, {"messages": messages}, env.questions.toolbox.schemas)
    assert (ids(example), example.rollouts[0].mask.tolist()) == (expected, rollout.mask.tolist())


def test_what_a_template_rewrites_afterwards_stays_as_it_was_sampled():
    tokenizer, empty = tooling.tokenizer("qwen3", enable_thinking=False), "<think>\n\n</think>\n\n"
    with tool_env(tokenizer, tools=[echo], reward=lambda completions: [1.0]) as env:
        text = tokenizer.hf.decode(ids(play(env, [call("echo", text="a", times=2), "42"])))
    own = rendered(tokenizer, [USER, *calling("a"), {"role": "assistant", "content": "42"}], [echo])
    assert text.count(empty) == 2
    assert text.replace(empty, "", 1) == own.rstrip()


@pytest.mark.parametrize("between", ["; ", "\n"])
def test_llama_can_call_in_parallel(between):
    tokenizer = tooling.tokenizer("llama3_2")
    calls = [json.dumps({"name": "echo", "parameters": {"text": text, "times": 2}}) for text in ('}; {"name"', "b")]
    with tool_env(tokenizer, tools=[echo], reward=lambda completions: [1.0]) as env:
        [rollout] = play(env, ["<|python_tag|>" + between.join(calls), 'It is {"name": "x"}']).rollouts
    own = rendered(tokenizer, [USER, *calling('}; {"name"'), calling("b")[1]], [echo], True)
    assert own.endswith("}}<|eot_id|>" + tokenizer.hf.decode(rollout.tokens[~rollout.mask]))
    assert rollout.verdict.metrics["tools/calls"] == 2


def test_a_template_with_no_tools_gets_the_plain_format(tmp_path):
    tokenizer = tooling.tokenizer("smollm2")
    turn = call("echo", text="a", times=2) + "\n" + call("echo", text="b", times=2)
    with tool_env(tokenizer, tools=[echo], reward=lambda completions: [1.0]) as env:
        group = play(env, [turn, "42"])
    question = (
        f"You can call these tools:\n{json.dumps(env.questions.toolbox.schemas[0]['function'])}\n"
        "To call one, write this and end your turn:\n"
        '<tool_call>\n{"name": "NAME", "arguments": {"ARGUMENT": VALUE}}\n</tool_call>\n\nWhat is 6 * 7?'
    )
    texts = [question, turn, "<tool_response>\naa\n</tool_response>\n<tool_response>\nbb\n</tool_response>", "42"]
    plain = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, texts, strict=True)]
    assert tokenizer.hf.decode(ids(group)) == rendered(tokenizer, plain, None).rstrip()
    messages = [USER, *calling("a", "b"), {"role": "assistant", "content": "42"}]
    assert ids(taught(tmp_path, tokenizer, {"messages": messages}, env.questions.toolbox.schemas)[0]) == ids(group)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_2", None, "none"])
def test_any_result_stays_text_and_can_be_read_back(name):
    tokenizer, draw = tooling.tokenizer(name), random.Random(0)
    form, added = tokenizer.tool_format, set(tokenizer.hf.added_tokens_decoder)
    pieces = [*tokenizer.hf.get_added_vocab(), "stridewise5f3a0x", '"', "\\", "é", "{{ x }}", "a b", "<|im_", "end|>"]
    turn = tokenizer.complete("")[0]
    harmless = form.encode_results(turn, ["echo"] * 2, ["a", "b"]).tolist()
    for _ in range(30):
        results = ["".join(draw.choices(pieces, k=5)) for _ in range(2)]
        reply = form.encode_results(turn, ["echo"] * 2, results)
        assert [t for t in reply.tolist() if t in added] == [t for t in harmless if t in added]
        assert form.decode_results(reply, ["echo"] * 2) == results


@pytest.mark.parametrize(
    ("text", "thinking", "calls"),
    [
        (f"<think>{call('a')}</think>{call('b', x=1)}", False, [ToolCall("b", {"x": 1})]),
        (f"{call('a')}</think>no", True, []),
        (f"<tool_call>{{oops</tool_call>{call('b')}", False, [ToolCall(), ToolCall("b")]),
        ('<tool_call>{"name": "a", "arguments": "{\\"x\\": 1}"}', False, [ToolCall("a", {"x": 1})]),
        ('<tool_call>{"name": "a", "arguments": [1]}</tool_call><tool_call>[]', False, [ToolCall()] * 2),
        ("<tool_call>" + "[" * 5000, False, [ToolCall()]),
    ],
)
def test_calls_are_read(text, thinking, calls):
    tokenizer = tooling.tokenizer("qwen3")
    assert tokenizer.tool_format.parse(tokenizer.complete(text)[0], thinking, [])[1] == calls


def test_xml_keeps_indentation_and_a_call_has_a_start():
    tokenizer = tooling.tokenizer("qwen3_5_think")
    before = "<tool_call>?</think>So:"
    text = "<tool_call>\n<function=a>\n<parameter=code>\n  x\n\n</parameter>\n</function>\n</tool_call><tool_call>{}"
    turn = tokenizer.complete(before + text)[0]
    assert tokenizer.tool_format.parse(turn, True, []) == ("So:", [ToolCall("a", {"code": "  x\n"}), ToolCall()])
    assert tokenizer.decode(turn[: tokenizer.tool_format.call_start(turn)]) == before


def test_the_tokenizers_own_response_template_is_used(monkeypatch, capsys):
    tokenizer = tooling.tokenizer("qwen2_5")
    monkeypatch.setattr(tokenizer.hf, "chat_template", tokenizer.hf.chat_template.replace("tool_call>", "use>"))
    assert HfToolFormat(tokenizer).name == "plain"
    assert "response_template" in capsys.readouterr().err
    field = {"open": "<use>", "close": "</use>", "content": "json", "repeats": True}
    own = {"start_anchor": "assistant\n", "fields": {"tool_calls": field | {"transform": {"function": "{content}"}}}}
    monkeypatch.setattr(tokenizer.hf, "response_template", own)
    assert HfToolFormat(tokenizer).parse(tokenizer.encode('<use>{"name": "a"}</use>'), False, [])[1] == [ToolCall("a")]


@pytest.mark.parametrize("tools", [[], [echo]])
def test_a_records_tools_and_earlier_calls_reach_the_template(tools):
    tokenizer, messages = tooling.tokenizer("qwen2_5"), [USER, *calling("a")]
    columns = {"prompt": messages, "tools": json.dumps([WEATHER])}
    problem = replace(PROBLEM, messages=tuple(Message(m["role"], m["content"], m) for m in messages), columns=columns)
    with tool_env(tokenizer, tools=tools, system_prompt="Hi.") as env:
        prompt = env.prompt(problem)
        expected = rendered(tokenizer, [{"role": "system", "content": "Hi."}, *messages], [WEATHER, *tools], True)
        assert tokenizer.hf.decode(prompt) == expected
        for each in problem, PROBLEM:
            length = len(env.prompt(each))
            assert (env.questions.longer_than([each], length - 1), env.questions.longer_than([each], length)) == (
                [(each, length)],
                [],
            )
        assert np.array_equal(env.prompt(replace(PROBLEM, columns={"tools": ["saw"]})), env.prompt(PROBLEM))


def test_sft_teaches_earlier_calls_and_reads_sharegpts_roles(tmp_path):
    said = [
        ("human", "Hi"),
        ("gpt", "Hello"),
        ("human", "Weather?"),
        ("function_call", '{"name": "weather", "arguments": {}}'),
        ("observation", "Rain"),
        ("gpt", "Wet"),
        ("human", "Thanks"),
        ("gpt", "Bye"),
    ]
    tokenizer, turns = tooling.tokenizer("qwen2_5"), [{"from": role, "value": text} for role, text in said]
    examples = taught(tmp_path, tokenizer, {"conversations": turns, "tools": [WEATHER]})
    trained = [tokenizer.hf.decode(r.tokens[r.mask]) for example in examples for r in example.rollouts]
    assert trained == [f"{call('weather')}<|im_end|>Wet<|im_end|>", "Bye<|im_end|>"]
    assert all("<tool_response>\nRain" in tokenizer.hf.decode(ids(example)) for example in examples)
