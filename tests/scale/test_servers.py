"""Runs on the stand-in: corrections, staleness, several servers, and servers that fail."""

import json
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from critics import PROMPTS, warmed_up
from runs_helpers import assert_same_run, metrics
from scale import launch
from scale.standin import Refusal, serving
from vision import seeing

import stridewise
from stridewise.config.configs import AuditConfig
from stridewise.config.resolve import resolve
from stridewise.core.arrays import as_tokens
from stridewise.core.problems import Problem
from stridewise.core.protocols import POLICY
from stridewise.core.rollouts import Group, Rollout
from stridewise.core.samples import Request
from stridewise.engine.learner.learner import TorchLearner
from stridewise.engine.model.source import ModelSource
from stridewise.engine.vllm import client, weight_sync
from stridewise.jobs.samplers import actors_for
from stridewise.trainer.trainer import Trainer

SMALL = {"steps": 3, "prompts": 4, "group_size": 4, "max_new_tokens": 8, "lr": 3e-3, "loss.entropy": 0.1}
KEY = "k3y-th4t-must-st4y-s3cr3t"


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(client, "PAUSES", (0.01,) * 3)


@pytest.fixture
def server(tiny_model):
    with serving(tiny_model) as standin:
        yield standin


@pytest.fixture
def train(tiny_model, tiny_data, tmp_path):
    def run(*servers, out="run", **settings):
        base = SMALL | {"model": tiny_model, "data": tiny_data, "sampler": [server.url for server in servers]}
        return stridewise.train(
            out=tmp_path / out, settings=base | {k.replace("__", "."): v for k, v in settings.items()}
        )

    return run


def rows_of(run):
    return pq.read_table(run.folder / "rollouts").to_pylist()


def sampled(server):
    return [body for path, body in server.calls if path == "/v1/completions"]


def from_call(server, number, failure, path="/v1/completions"):
    """From that many calls of a path on, the server fails in this way on all paths."""
    server.before = lambda *_: sum(called == path for called, _ in server.calls) >= number and failure()


def test_a_gap_beyond_rounding_stops_the_run_before_its_update(train, server, tmp_path):
    server.noise = 0.05
    assert 0.01 < metrics(train(server, steps=1).folder)[0]["logprob_gap"] < 0.1
    server.calls.clear()
    from_call(server, 2, lambda: setattr(server, "noise", 1.0))
    with pytest.raises(stridewise.RunError, match=r"In step 2 .* more than rounding.*checkpoint of step 1 is whole"):
        train(server)
    assert len(metrics(tmp_path / "run")) == 1


@pytest.mark.parametrize("lora", [0, 2])
def test_sampling_ahead_is_exactly_one_step_stale_and_overlaps_the_update(train, server, tiny_model, tmp_path, lora):
    arrived, real = threading.Event(), TorchLearner.update
    server.before = lambda path, body: arrived.set() if path == "/v1/completions" else None

    def update(self, groups, loss, step):
        """Every update but the last waits until the server has been asked for the next step."""
        assert step == 4 or arrived.wait(30)
        return real(self, groups, loss, step)

    def collect(self, step, real=Trainer.collect):
        collected = real(self, step)
        arrived.clear()
        return collected

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TorchLearner, "update", update)
        patch.setattr(Trainer, "collect", collect)
        run = train(server, sample_ahead=True, steps=4, lora=lora, save_every=1, keep_checkpoints=4)
    assert len(sampled(server)) == 1 + bool(lora) + 4 * 4
    models = {0: tiny.plain_model(tiny_model)}
    for step in (1, 2):
        models[step] = tiny.plain_model(train(server, out=f"to-{step}", sample_ahead=True, steps=step, lora=lora).model)
    for row in rows_of(run):
        assert row["weights_step"] == max(row["step"] - 2, 0)
        prompt, tokens = as_tokens(row["prompt"]), as_tokens(row["tokens"])
        for step, model in models.items():
            theirs = tiny.plain_logprobs(model, prompt, tokens)[range(len(tokens)), tokens].detach().numpy()
            assert np.allclose(row["logprobs"], theirs, atol=2e-5) == (step == row["weights_step"])


def test_several_servers_share_the_work_and_a_probe_goes_to_its_responses_server(train, server, tiny_model):
    alone = train(server, out="alone", method="shape", steps=2, shape__probes=2, shape__probe_tokens=2)
    with serving(tiny_model) as a, serving(tiny_model) as b:
        run = train(a, b, method="shape", steps=2, shape__probes=2, shape__probe_tokens=2)
    assert_same_run(run.folder, alone.folder)
    for own in (a, b):
        prompts = [body["prompt"] for body in sampled(own) if body["max_tokens"] == 8]
        probes = [body["prompt"] for body in sampled(own) if body["max_tokens"] == 2]
        assert len(prompts) == 4 < len(probes)
        assert all(any(probe[: len(prompt)] == prompt for prompt in prompts) for probe in probes)


def test_likelihoods_are_the_learners(train, server):
    rows = rows_of(train(server, method="shape", shape__potential="likelihood", temperature=0.7, steps=1))
    assert all(body["max_tokens"] > 1 for body in sampled(server)), "the server is asked to score nothing"
    ours = rows_of(train(out="ours", method="shape", shape__potential="likelihood", temperature=0.7, steps=1))
    assert [row["potentials"][0] for row in rows] == pytest.approx([row["potentials"][0] for row in ours], rel=1e-3)


def test_guided_rollouts_stay_with_the_rank_and_an_environment_goes_to_the_server(
    train, server, tiny_data, tmp_path, request
):
    (tmp_path / "library.toml").write_text('pause = ["so now"]')
    run = train(
        server, method="ctrl-r", patterns=tmp_path / "library.toml", ctrl_r__fit_tokens=100, eval_data=tiny_data
    )
    assert all(line["pattern_rate"] == 1 and line["logprob_gap"] < 1e-4 for line in metrics(run.folder))
    assert sum(body["n"] == 1 for body in sampled(server)) == 20
    run = train(
        server, out="turns", data=f"{request.config.rootpath}/tests/tasks/envs/worlds.py:Say", prompts=1, steps=2
    )
    assert all(line["turns"] > 1 and line["logprob_gap"] < 1e-4 for line in metrics(run.folder))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("lora", [0, 2])
def test_a_verifier_has_a_server_or_an_adapter_of_its_own(train, tmp_path, lora, frozen):
    model = warmed_up(tmp_path)
    cycle = {"method": "stride-feedback", "feedback.generator_steps": 1, "feedback.rounds": 1, **PROMPTS}
    cycle["feedback.frozen"] = frozen
    with serving(model) as first, serving(model) as second:
        own = {} if lora else {"verifier_sampler": second.url}
        run = train(first, model=model, lora=lora, steps=5, max_new_tokens=12, loss__entropy=0.001, **cycle, **own)
    updates = [line for line in metrics(run.folder) if not frozen or line["phase"] == "generator"]
    assert max(line["logprob_gap"] for line in updates) < 1e-4
    calls = sampled(first if lora else second)
    if not frozen:
        assert any(body["n"] == 5 and body["max_tokens"] == 12 for body in calls)
    elif lora:
        assert {body["model"] is None for body in calls[2:]} == {False, True}, "only the policy has an adapter"
    else:
        assert len({body["cache_salt"] for body in calls[1:]}) == 1, "the verifier's weights never change"


def test_images_reach_the_server_as_the_learner_sees_them(train, tmp_path):
    model, data = seeing.save_model(tmp_path / "model", "idefics3"), seeing.save_problems(tmp_path)
    with serving(model) as tiled, pytest.raises(stridewise.RunError, match=r"--mm-processor-kwargs '(.*)'") as refusal:
        train(tiled, model=model, data=data)
    with serving(model, **json.loads(str(refusal.value).split("'")[-2])) as server:
        run = train(server, model=model, data=data, steps=2)
        assert sum(path == "/inference/v1/generate" for path, _ in server.calls) == 6
        probed = {"model": model, "data": data, "steps": 1, "method": "shape", "shape.potential": "likelihood"}
        theirs, ours = (rows_of(train(*own, out=f"on-{len(own)}", **probed)) for own in ([server], []))
    assert [row["potentials"][0] for row in theirs] == pytest.approx([row["potentials"][0] for row in ours], rel=1e-3)
    assert all(line["logprob_gap"] < 1e-4 for line in metrics(run.folder))


def test_sharded_ranks_publish_what_one_would(train, server, tiny_model, tiny_data, tmp_path):
    cases = {"full": {}, "lora": {"lora": 2}, "ahead": {"sample_ahead": True}}
    base = SMALL | {"model": tiny_model, "data": tiny_data, "sampler": server.url, "shard": True, "device": "cpu"}
    launch.on_ranks([{"out": tmp_path / name, "settings": base | own} for name, own in cases.items()], tmp_path)
    for name, own in cases.items():
        assert launch.error_of(tmp_path / name) is None
        launch.assert_alike(tmp_path / name, train(server, out=f"{name}-alone", **own).folder)


def test_passing_faults_are_retried_a_bounded_number_of_times(train, server):
    whole, faults = train(server, out="whole"), iter(range(10**6))

    def flaky(path, body):
        turn = next(faults)
        if turn % 9 == 1:
            raise Refusal(503, "busy")
        return turn % 9 == 2

    server.before = flaky
    assert_same_run(train(server, requests=1).folder, whole.folder)

    tries = []
    server.before = lambda path, body: path == "/v1/models" and not tries.append(path)
    with pytest.raises(stridewise.InputError, match="Start it, or fix the address"):
        train(server, out="never")
    assert len(tries) == 4


@pytest.mark.parametrize("lora", [0, 2])
@pytest.mark.parametrize("fate", ["dies", "freezes"])
def test_a_server_lost_in_mid_step_ends_the_run_and_the_same_command_resumes(train, server, fate, lora):
    whole, thawed = train(server, out="whole", lora=lora, save_every=1), threading.Event()
    server.calls.clear()
    from_call(server, 1 + bool(lora) + 4 + 2, (lambda: True) if fate == "dies" else thawed.wait)
    with pytest.raises(stridewise.RunError, match=rf"server {server.url} .*checkpoint of step 1 is whole"):
        train(server, lora=lora, save_every=1, patience_seconds=4)
    server.before = lambda *_: None  # it comes back with the weights that the broken run left in it
    thawed.set()
    assert_same_run(train(server, lora=lora, save_every=1).folder, whole.folder)
    assert not server.adapters


def test_a_failed_load_or_a_short_answer_stops_the_run(train, server):
    def refuse(path, body):
        if path == "/v1/load_lora_adapter" and len(sampled(server)) > 2:
            raise Refusal(400, "No adapter found")

    server.before = refuse
    with pytest.raises(stridewise.RunError, match=r"No adapter found\. It must be able to read"):
        train(server, lora=2)
    server.before = lambda path, body: body.update(n=2) if body.get("max_tokens") == 8 else None
    with pytest.raises(stridewise.RunError, match="did not give 4 whole responses"):
        train(server, out="short")


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"processed": False}, {"temperature": 0.9}, "--logprobs-mode processed_logprobs"),
        ({"development": False}, {}, "VLLM_SERVER_DEV_MODE=1"),
        ({"development": False}, {"lora": 2}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ({"context": 40}, {"max_new_tokens": 36}, "larger --max-model-len"),
        ({}, {"sampler": "builtin", "sample_ahead": True}, "Give sampler="),
        ({}, {"sampler": "ftp://127.0.0.1"}, "no server's address"),
    ],
)
def test_a_server_that_cannot_serve_is_refused_at_the_start(train, tiny_model, options, settings, message):
    with serving(tiny_model, **options) as server, pytest.raises(stridewise.InputError, match=message):
        train(server, **settings)


def test_a_key_reaches_no_log_and_no_file(cli, tiny_model, tiny_data, tmp_path, monkeypatch):
    flags = ["train", "--model", tiny_model, "--data", tiny_data, "--steps", 1, "--max-new-tokens", 4, "--prompts", 1]
    with serving(tiny_model, key=KEY) as server:
        host = server.url.removeprefix("http://")
        results = [
            cli(*flags, "--out", tmp_path, "--sampler", url) for url in (f"http://a:{KEY}@{host}", f"{host}?k={KEY}")
        ]
        for key in (f"{KEY}-wrong", KEY):
            monkeypatch.setenv("VLLM_API_KEY", key)
            results.append(cli(*flags, "--out", tmp_path, "--sampler", f"{server.url}/v1"))
    assert [code for code, _, _ in results] == [2, 2, 2, 0]
    assert all("VLLM_API_KEY" in error for _, _, error in results[:3])
    assert KEY not in str(results)
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


def test_a_server_that_takes_an_adapter_and_ignores_it_is_refused_at_the_start(train, server):
    server.before = lambda path, body: body.update(model=None) if path == "/v1/completions" else None
    with pytest.raises(stridewise.InputError, match="takes an adapter, but does not apply it"):
        train(server, lora=2)


def test_a_server_is_left_at_the_revision_that_it_was_started_with(train, server, tiny_model, tmp_path, monkeypatch):
    server.root, server.revision = "lab/model", "v1"
    server.hub = {"lab/model": tiny.save_model(tmp_path / "main", initializer_range=0.5)}
    monkeypatch.setattr(weight_sync, "snapshot_download", lambda _, revision, **__: {"v1": tiny_model}[revision])
    train(server, steps=1)
    torch.testing.assert_close(server.model.state_dict(), tiny.plain_model(tiny_model).state_dict(), atol=0, rtol=0)


def test_commands_that_train_nothing_sample_from_a_server_and_leave_it_alone(server, tiny_model, tiny_data, tmp_path):
    options = {"model": tiny_model, "data": tiny_data, "sampler": server.url, "max_new_tokens": 6}
    [theirs], [ours] = (stridewise.evaluate(**options | own, temperature=0) for own in ({}, {"sampler": "builtin"}))
    assert (theirs.accuracy, theirs.tokens) == (ours.accuracy, ours.tokens)
    assert len(sampled(server)) == 1 + 10
    assert stridewise.check(**options, prompts=2, lora=2).groups == 2
    assert len(sampled(server)) == 1 + 10 + 1 + 2
    assert {path for path, _ in server.calls} == {"/v1/models", "/tokenize", "/v1/completions"}
    with pytest.raises(stridewise.InputError, match="holds another model"):
        stridewise.evaluate(**options | {"model": tiny.save_model(tmp_path, initializer_range=0.5)})


def test_an_audit_gets_the_entropies_that_a_server_lacks(server, tiny_model, tiny_data):
    recipe = resolve(AuditConfig, {"model": tiny_model, "data": tiny_data, "sampler": server.url})
    prompt = as_tokens([tiny.BOS, 7])
    with actors_for(recipe, {POLICY: ModelSource(recipe.model)}) as actors:
        [[sample]] = actors[POLICY].sampler.sample([Request(prompt, 1, 5, 0.7, seed=0)])
        [scores] = actors[POLICY].scorer.score([Group(Problem("", (), ""), prompt, (Rollout.of(sample),))], 0.7)
    logprobs = tiny.plain_logprobs(tiny.plain_model(tiny_model), prompt, sample.tokens, 0.7).detach()
    assert scores.entropy == pytest.approx(-(logprobs.exp() * logprobs).sum(-1).numpy(), abs=1e-5)


def test_a_stop_string_ends_a_servers_response(train, server):
    rows, stop = rows_of(train(server, steps=1, stop="so")), tiny.WORDS.index("so")
    stopped = [row for row in rows if stop in row["tokens"]]
    assert stopped and all(row["tokens"].index(stop) == len(row["tokens"]) - 1 for row in stopped)
    assert not any(row["cut_off"] for row in stopped)


@pytest.mark.parametrize("stop", [["so"], ["<s>", "1 2"], ["so", "now", "and", "say", "?"]])
def test_a_server_stops_at_stop_strings_and_the_ids_end_where_ours_do(train, server, stop):
    """A server that finds no stop string, or finds one where there is none, gives the same responses."""

    def responses(out):
        server.generated = 0
        rows = rows_of(train(server, out=out, steps=1, stop=stop))
        return [(row["tokens"], row["cut_off"]) for row in rows], server.generated

    stopping, few = responses("stopping")
    server.detokenize = lambda *_: ""
    blind, many = responses("blind")
    server.detokenize = lambda *_: stop[0]
    hasty, _ = responses("hasty")
    assert stopping == blind == hasty and few < many


def test_a_prefetched_reward_knows_its_step_and_cannot_delay_a_stop(train, server, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os, signal, time\n"
        "def step(completions, trainer_state):\n"
        "    if trainer_state.global_step == 3:\n"
        "        os.kill(os.getpid(), signal.SIGTERM)\n"
        "        time.sleep(10)\n"
        "        open(__file__ + '.returned', 'w')\n"
        "    return [trainer_state.global_step] * len(completions)\n"
    )
    with pytest.raises(KeyboardInterrupt):
        train(
            server,
            out="run",
            sample_ahead=True,
            steps=5,
            keep_uniform=True,
            reward=f"{tmp_path}/mine.py:step",
        )
    assert [line["reward"] for line in metrics(tmp_path / "run")] == [0, 1, 2]
    assert (tmp_path / "run/checkpoints/step-000003").is_dir() and not (tmp_path / "mine.py.returned").exists()


def test_servers_follow_an_adapters_alpha_and_targets_and_a_checkpoint_as_the_model(train, server):
    run = train(server, lora=2, lora_alpha=40, lora_targets="v_proj,up_proj", lr=0.02)
    checkpoint = run.folder / "checkpoints/step-000003"
    later = train(server, out="later", model=checkpoint, steps=1)
    assert max(line["logprob_gap"] for line in [*metrics(run.folder), *metrics(later.folder)]) < 1e-4
    with pytest.raises(stridewise.InputError, match="cannot sample a new adapter"):
        train(server, out="stacked", model=checkpoint, lora=2)
