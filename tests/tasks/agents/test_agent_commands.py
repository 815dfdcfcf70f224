"""Real clients train a tiny model through the commands, on exactly the tokens that it sampled."""

import json
from contextlib import suppress

import numpy as np
import openai
import pyarrow.parquet as pq
import pytest
import tiny
import tooling
import torch
from agent_helpers import TOOLS, ask, client, user
from runs_helpers import assert_same_run, metrics

import stridewise
from stridewise.engine.sampler.fast import FastSampler
from stridewise.utils.errors import InputError

CALLS = {
    "qwen3": '<tool_call>{"name":"echo","arguments":{"text":"hi"}}</tool_call>',
    "llama3_1": '{"name":"echo","parameters":{"text":"hi"}}',
}
"""Each is one token, and is spaced otherwise than its template would render it."""
RECORDS = [{"task": "a"}, {"task": "b"}]
SMALL = {"prompts": 2, "group_size": 4, "max_new_tokens": 4}
AGENT_FILE = """
from openai import OpenAI

CLIENT = OpenAI(api_key="unset")
BONUS = 0

def agent(row, endpoint):
    client = CLIENT.with_options(base_url=endpoint.base_url, api_key=endpoint.api_key)
    messages = [{"role": "user", "content": row["question"]}]
    messages.append(client.chat.completions.create(model=endpoint.model, messages=messages).choices[0].message)
    messages.append({"role": "user", "content": "so ?"})
    answer = client.chat.completions.create(model=endpoint.model, messages=messages).choices[0].message.content
    return {"answer": answer, "turn_rewards": [BONUS, 0]}
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A random model for each template, which mostly calls the tool, says a letter, or ends its turn."""
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    folders = {}
    for name, call in CALLS.items():
        folders[name] = folder = tmp_path_factory.mktemp(name)
        tooling.tokenizer(name).hf.save_pretrained(folder)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens([call])
        tokenizer.save_pretrained(folder)
        torch.manual_seed(0)
        ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": None, "bos_token_id": None}
        model = LlamaForCausalLM(LlamaConfig(**tiny.SIZES | ends | {"vocab_size": len(tokenizer)}))
        model.model.embed_tokens.weight.data[:, 0] = 5
        for token, bias in {call: 1.8, tokenizer.eos_token: 1.8, "a": 1.4}.items():
            model.lm_head.weight.data[tokenizer.convert_tokens_to_ids(token), 0] = bias
        model.save_pretrained(folder)
    return folders


def with_openai(stream, received):
    """Make a loop that goes on once from its history, and then trims that."""

    def reply(endpoint, messages):
        if not stream:
            return ask(endpoint, messages, tools=TOOLS).message
        with client(endpoint).chat.completions.stream(model=endpoint.model, messages=messages, tools=TOOLS) as events:
            with suppress(openai.LengthFinishReasonError):
                events.until_done()
            return events.current_completion_snapshot.choices[0].message

    def agent(row, endpoint):
        messages = [user(row["task"])]
        first = reply(endpoint, messages)
        results = [{"role": "tool", "tool_call_id": call.id, "content": "hi"} for call in first.tool_calls or ()]
        received.extend(results)
        second = reply(endpoint, [*messages, first, *(results or [user("Go on.")])])
        third = reply(endpoint, [user(f"In short: {second.content}")])
        return len(results) + len(third.content or "") / 10

    return agent


def with_openai_agents(stream, received):
    """Make an agent of that library, which is then asked again with no history."""
    import agents

    shared_client = openai.AsyncOpenAI(api_key="unset")

    @agents.function_tool
    def echo(text: str) -> str:
        """Repeat a text."""
        received.append(text)
        return text

    async def answer(solver, question):
        with suppress(agents.MaxTurnsExceeded, agents.ModelBehaviorError):
            if not stream:
                return (await agents.Runner.run(solver, question, max_turns=2)).final_output
            result = agents.Runner.run_streamed(solver, question, max_turns=2)
            async for _ in result.stream_events():
                pass
            return result.final_output
        return "none"

    async def agent(row, endpoint):
        episodes_client = shared_client.with_options(base_url=endpoint.base_url, api_key=endpoint.api_key)
        model = agents.OpenAIChatCompletionsModel(endpoint.model, episodes_client)
        solver = agents.Agent("solver", instructions="Echo.", tools=[echo], model=model)
        first = await answer(solver, row["task"])
        return len(first) + len(await answer(solver, f"In short: {first}")) / 10

    return agent


def turns_with_contexts(stored):
    """Yield the context, the tokens and the log-probs of each turn of a stored rollout."""
    edges = np.flatnonzero(np.diff(stored["mask"], prepend=False, append=False)).tolist()
    for start, stop in zip(edges[::2], edges[1::2], strict=True):
        row = max((index for index in stored["row_starts"] or () if index < start), default=None)
        context = stored["prompt"] + stored["tokens"][:start] if row is None else stored["tokens"][row:start]
        yield context, stored["tokens"][start:stop], stored["logprobs"][start:stop]


@pytest.mark.parametrize(
    ("library", "template", "stream"),
    [
        (with_openai, "qwen3", False),
        (with_openai, "llama3_1", True),
        (with_openai_agents, "qwen3", True),
        (with_openai_agents, "llama3_1", False),
    ],
)
def test_a_real_client_trains_on_the_ids_that_were_sampled(models, tmp_path, monkeypatch, library, template, stream):
    sampled = []
    sample = FastSampler.sample

    def recording(self, requests):
        results = sample(self, requests)
        for request, samples in zip(requests, results, strict=True):
            sampled.extend((request.prompt.tolist(), each.tokens.tolist()) for each in samples)
        return results

    monkeypatch.setattr(FastSampler, "sample", recording)
    received = []
    agent = library(stream, received)
    options = SMALL | {"data": RECORDS[:1], "prompts": 1, "group_size": 8, "steps": 1, "lr": 1e-2}
    run = stridewise.train(model=models[template], agent=agent, out=tmp_path, **options)

    rollouts = pq.read_table(tmp_path / "rollouts").to_pylist()
    turns = [turn for stored in rollouts for turn in turns_with_contexts(stored)]
    assert sorted(turn[:2] for turn in turns) == sorted(sampled)
    assert received and all(len(stored["row_starts"]) == 1 for stored in rollouts)
    plain = tiny.plain_model(models[template]).requires_grad_(False)
    for context, tokens, logprobs in turns_with_contexts(max(rollouts, key=lambda stored: len(stored["tokens"]))):
        every = tiny.plain_logprobs(plain, np.array(context), np.array(tokens))
        np.testing.assert_allclose(logprobs, every[range(len(tokens)), tokens], atol=1e-4)

    [step] = metrics(tmp_path)
    assert step["logprob_gap"] < 1e-5 and step["agent/failed"] == 0
    assert step["trained_tokens"] == sum(len(tokens) for _, tokens in sampled)
    before, after = (tiny.stored_weights(folder)["lm_head.weight"] for folder in (models[template], run.model))
    assert not before.equal(after)


@pytest.fixture
def agent_file(tmp_path):
    file = tmp_path / "agent.py"
    file.write_text(AGENT_FILE)
    return file


def test_a_run_resumes_exactly_and_not_with_an_edited_agent(tiny_model, tiny_data, tmp_path, agent_file, monkeypatch):
    options = SMALL | {"model": tiny_model, "data": tiny_data, "agent": f"{agent_file}:agent", "steps": 3, "lr": 1e-2}
    stridewise.train(out=tmp_path / "unbroken", **options)

    sample = FastSampler.sample
    rounds = []

    def interrupted(self, requests):
        rounds.append(requests)
        if len(rounds) == 4:  # The agents of step 2 are waiting for their second turns.
            raise KeyboardInterrupt
        return sample(self, requests)

    monkeypatch.setattr(FastSampler, "sample", interrupted)
    with pytest.raises(KeyboardInterrupt):
        stridewise.train(out=tmp_path / "run", **options)
    agent_file.write_text(AGENT_FILE.replace("BONUS = 0", "BONUS = 1"))
    with pytest.raises(InputError, match=r"The agent .* has changed .* in BONUS"):
        stridewise.train(out=tmp_path / "run", **options)
    agent_file.write_text(AGENT_FILE)
    stridewise.train(out=tmp_path / "run", **options)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_eval_and_check_take_an_agent(cli, tiny_model, tiny_data, agent_file):
    flags = ["--model", tiny_model, "--data", tiny_data, "--agent", f"{agent_file}:agent", "--max-new-tokens", 4]
    code, out, _ = cli("eval", *flags, "--json")
    assert code == 0 and json.loads(out)["accuracy"] is not None
    code, out, _ = cli("check", *flags, "--prompts", 2, "--group-size", 2, "--json")
    assert code == 0 and json.loads(out)["tool_metrics"]["agent/calls"] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agent": lambda row: 1}, r"Define it as agent\(row, endpoint\)"),
        ({"tools": "calculator"}, r"^tools=\.\.\. does not apply to an agent"),
        ({}, "the agent made no call"),
    ],
)
def test_an_agent_that_cannot_work_stops_the_job(tiny_model, options, message):
    with pytest.raises(InputError, match=message):
        stridewise.evaluate(**{"model": tiny_model, "data": RECORDS, "agent": lambda row, endpoint: 1} | options)
