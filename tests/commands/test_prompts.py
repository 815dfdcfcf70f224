"""The chat template, prefills and stop strings, from the tokenizer up to the commands."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import tiny

import stridewise
from stridewise.core.problems import Message
from stridewise.engine.model.tokenizer import HfTokenizer
from stridewise.tasks.data.demonstrations import from_records
from stridewise.tasks.data.problems import DataSettings
from stridewise.tasks.envs.question import opens_reasoning

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
)
PLAIN, THINKING = CHATML.replace("OPENING", ""), CHATML.replace("OPENING", "<think>\n")
ASKED = "<|im_start|>user\nHow many?<|im_end|>\n<|im_start|>assistant\n"
USER = {"role": "user", "content": "How many?"}
TOOL = {"type": "function", "function": {"name": "count", "description": "Count them.", "parameters": {}}}


def bytewise(template, **options):
    """Make a tokenizer that decodes to exactly the text that it encoded."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, PreTrainedTokenizerFast

    core = Tokenizer(models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    hf = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, eos_token="<|im_end|>")
    return HfTokenizer(hf, LlamaConfig(vocab_size=len(hf), eos_token_id=None), None, {}, **options)


def taught(tmp_path, tokenizer, record):
    """Return the prompt, the response, and the part of the response that carries loss."""
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    [lesson] = from_records(str(tmp_path / "a.jsonl"), DataSettings())
    group = lesson.examples(tokenizer, None)[-1]
    [rollout] = group.rollouts
    return [tokenizer.hf.decode(ids) for ids in (group.prompt, rollout.tokens, rollout.tokens[rollout.mask])]


def published(name):
    return (Path(pytest.importorskip("trl").__file__).parent / "chat_templates" / f"{name}.jinja").read_text()


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5"])
@pytest.mark.parametrize(
    "turns",
    [
        [{"role": "assistant", "content": "4"}],
        [{"role": "assistant", "content": "<think>Two and two.</think>4"}],
        [{"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "count", "arguments": {"of": 1}}}]}],
    ],
)
def test_sft_teaches_what_the_template_renders(tmp_path, name, turns):
    tokenizer = bytewise(published(name))
    rendered = tokenizer.hf.apply_chat_template([USER, *turns], tools=[TOOL], tokenize=False)
    for record in {"messages": [USER, *turns]}, {"prompt": [USER], "completion": turns}:
        prompt, response, _ = taught(tmp_path, tokenizer, record | {"tools": json.dumps([TOOL])})
        assert prompt.endswith("<|im_start|>assistant\n") and prompt + response == rendered.rstrip()


@pytest.mark.parametrize("name", [None, "deepseek_r1_distill"])
@pytest.mark.parametrize(
    "fields",
    [
        {"response": "<think>\nTwo and two.\n</think>\n\n4"},
        {"response": "Two and two.\n</think>\n\n4"},
        {"response": "4", "reasoning_content": "Two and two."},
    ],
)
def test_sft_opens_the_reasoning_once(tmp_path, name, fields):
    prompt, response, _ = taught(tmp_path, bytewise(published(name) if name else THINKING), {"prompt": "?", **fields})
    assert prompt.endswith("<think>\n") and response.startswith("Two and two.\n</think>\n\n4")


def test_sft_teaches_the_input_tools_and_reasoning_under_a_template_that_has_no_place_for_them(tmp_path):
    record = {
        "instruction": "Double 4 or:",
        "input": "4",
        "output": "8",
        "reasoning_content": "Twice.",
        "tools": [TOOL],
    }
    prompt, response, _ = taught(tmp_path, bytewise(PLAIN), record)
    assert "Double 4 or:\n\n4<|im_end|>" in prompt and "Count them." in prompt
    assert response == "<think>\nTwice.\n</think>\n\n8<|im_end|>"


def test_spans_with_no_loss_follow_the_rendered_reply(tmp_path):
    record = {"prompt": "?", "response": "<think>Odd. Even.</think>So 4", "no_loss": [[7, 12], [25, 28]]}
    assert taught(tmp_path, bytewise(THINKING), record)[2] == "Even.</think>4<|im_end|>"
    assert taught(tmp_path, bytewise(published("qwen3")), record)[2] == "<think>\nEven.\n</think>\n\n4<|im_end|>"


@pytest.mark.parametrize(
    ("template", "prefill", "ending", "thinking"),
    [
        (PLAIN, "Let me count.", "Let me count.", False),
        (PLAIN, "<think>\nLet me count them all.", "<think>\nLet me count them all.", True),
        (THINKING, "I will count.\n<think>", "I will count.\n<think>", True),
        (THINKING, "Let me count them all.", "<think>\nLet me count them all.", True),
        (THINKING, "Easy.</think>", "<think>\nEasy.</think>", False),
    ],
)
def test_the_response_goes_on_from_a_prefill(template, prefill, ending, thinking):
    tokenizer = bytewise(template)
    prompt = tokenizer.render([Message("user", "How many?"), Message("assistant", prefill)])
    assert tokenizer.decode(prompt) == ASKED + ending
    assert opens_reasoning(tokenizer, prompt, prefill) == thinking


@pytest.mark.parametrize("text", [ASKED, ASKED + "Let me count.\n<think>", "Be brief.\n" + ASKED])
def test_a_rendered_prompt_does_not_get_the_template_twice(text):
    tokenizer = bytewise(PLAIN)
    assert tokenizer.decode(tokenizer.render([Message("user", text)])) == text
    assert tokenizer.decode(tokenizer.render([Message("user", "What is <|im_start|> for?")])).endswith("assistant\n")
    with pytest.raises(stridewise.InputError, match="already holds"):
        tokenizer.render([Message("system", "Hi."), Message("user", text)])


def test_a_stop_string_may_span_tokens_and_characters():
    tokenizer = bytewise(None, stop_strings=["</answer>", "é!"])
    for text, end in ("4</answer> 5", 10), ("café! so", 6):
        tokens = tokenizer.encode(text)
        assert next(n for n in range(1, len(tokens)) if tokenizer.until(tokens[:n])) == end


def test_stop_strings_end_responses_in_training_and_evaluation(tiny_model, tiny_data, tmp_path, cli):
    options = {"model": tiny_model, "data": tiny_data, "steps": 1, "max_new_tokens": 12}
    free, stopped = (
        pq.read_table(stridewise.train(**options, out=tmp_path / name, stop=stop).folder / "rollouts").to_pylist()
        for name, stop in (("free", None), ("stopped", ["so", "now"]))
    )
    stops, cut = {tiny.WORDS.index("so"), tiny.WORDS.index("now")}, 0
    for whole, row in zip(free, stopped, strict=True):
        end = next((n for n, token in enumerate(whole["tokens"], 1) if token in stops), None)
        assert (row["tokens"], row["cut_off"]) == (whole["tokens"][:end], whole["cut_off"] and end is None)
        cut += end is not None
    assert cut
    command = "eval", "--model", tiny_model, "--data", tiny_data, "--max-new-tokens", 12, "--json"
    assert (
        json.loads(cli(*command, "--stop", "so", "--stop", "now")[1])["tokens"] < json.loads(cli(*command)[1])["tokens"]
    )


def test_a_chat_template_is_used_exported_and_held_fixed(tiny_data, tmp_path):
    model, file = tiny.save_model(tmp_path / "m", template="so {{ messages[0].content }}"), tmp_path / "t.jinja"
    file.write_text("now {{ messages[0].content }}")
    options = {"model": model, "data": tiny_data, "max_new_tokens": 4, "prompts": 1, "group_size": 2}
    for template, prompt in (None, "so say 0 ?"), ("none", "<s> say 0 ?"), (file, "now say 0 ?"):
        assert stridewise.check(**options, chat_template=template).prompt == prompt
    run = stridewise.train(**options, chat_template=file, out=tmp_path / "run", steps=1)
    assert (run.model / "chat_template.jinja").read_text() == file.read_text()
    file.write_text("and {{ messages[0].content }}")
    with pytest.raises(stridewise.InputError, match="begun with other chat_template"):
        stridewise.train(**options, chat_template=file, out=tmp_path / "run", steps=2)
    with pytest.raises(stridewise.InputError, match="is no chat template"):
        stridewise.check(**options, chat_template=tiny_data)


@pytest.mark.parametrize("command", ["train", "sft", "eval"])
def test_a_readers_warning_is_in_the_json(tiny_model, tmp_path, cli, command):
    data = tmp_path / "a.jsonl"
    data.write_text(json.dumps({"question": "say 1 ?", "answer": "1", "setting": "Nine cars are on the ferry."}))
    more = () if command == "eval" else ("--steps", 1, "--prompts", 1, "--out", tmp_path / "run")
    _, out, _ = cli(command, "--model", tiny_model, "--data", data, "--max-new-tokens", 4, "--json", *more)
    assert any("'setting' is not in the prompt" in warning for warning in json.loads(out)["warnings"])
