"""`--sampler vllm`. Tests that take `engine` also run on the real vLLM, if it is installed."""

import json
import tomllib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from critics import PROMPTS, warmed_up
from runs_helpers import assert_same_run, metrics
from scale import engine_standin

import stridewise
from stridewise.config.configs import EvalConfig, TrainConfig
from stridewise.config.resolve import resolve
from stridewise.core.arrays import as_tokens
from stridewise.core.protocols import POLICY
from stridewise.core.samples import Request
from stridewise.engine.actors import ActorSpec, load_actors
from stridewise.engine.learner.correction import DEFAULT_CORRECTION
from stridewise.engine.learner.optimizer import Optimizer
from stridewise.engine.model import model as models
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import LearnerSettings, ModelSettings
from stridewise.engine.vllm import installed
from stridewise.engine.vllm.colocated import Colocated, LocalService
from stridewise.jobs import samplers
from stridewise.runs.manifest import Manifest

SMALL = {"steps": 2, "prompts": 2, "group_size": 4, "max_new_tokens": 8, "lr": 1e-2, "loss.entropy": 0.1}
OWN = {
    "shape": {"shape.segments": 2, "shape.probes": 2, "shape.probe_tokens": 2},
    "ctrl-r": {"ctrl_r.fit_tokens": 60, "ctrl_r.states": 4, "ctrl_r.unguided": 0.25},
    "ctrl-r-learned": {},
}


@pytest.fixture
def started(monkeypatch):
    return engine_standin.install(monkeypatch)


@pytest.fixture(params=["stand-in", "vllm"])
def engine(request, tiny_model, tmp_path):
    """The settings for that engine, and the rounding that is allowed."""
    if request.param == "stand-in":
        request.getfixturevalue("started")
        return SimpleNamespace(settings={"model": tiny_model, "device": "cpu"}, gap=1e-4)
    if not installed.installed_version():
        pytest.skip("vLLM is not installed")
    model = tiny.save_model(tmp_path / "wide", hidden_size=64, intermediate_size=128, head_dim=64)
    cuda = torch.cuda.is_available()
    settings = {"model": model, "cache_gb": 0.25, "dtype": "bfloat16" if cuda else "float32"}
    return SimpleNamespace(settings=settings, gap=0.03 if cuda else 1e-4)


@pytest.fixture
def train(tiny_model, tiny_data, tmp_path):
    (tmp_path / "library.toml").write_text('pause = ["so now"]')

    def run(out="run", method="grpo", **settings):
        base = SMALL | {"model": tiny_model, "data": tiny_data, "sampler": "vllm", "method": method, "device": "cpu"}
        base |= OWN.get(method, {}) | ({"patterns": tmp_path / "library.toml"} if "ctrl" in method else {})
        return stridewise.train(out=tmp_path / out, settings=base | settings)

    return run


def rows_of(run):
    return pq.read_table(run.folder / "rollouts").to_pylist()


@pytest.mark.parametrize(("method", "lora"), [("stride-ngram", 0), ("shape", 2), ("ctrl-r", 0), ("ctrl-r", 2)])
def test_the_engine_follows_the_learner_and_draws_what_the_builtin_sampler_does(engine, train, method, lora):
    settings = engine.settings | {"method": method, "lora": lora, "temperature": 0.7, "lr": 0.05 if lora else 0.01}
    run, start = train(**settings), tiny.plain_model(engine.settings["model"])
    assert all(line["logprob_gap"] < engine.gap for line in metrics(run.folder))
    moved = []
    for row in (row for row in rows_of(run) if row["step"] == 2):
        logprobs = tiny.plain_logprobs(start, as_tokens(row["prompt"]), as_tokens(row["tokens"]), 0.7).detach()
        moved += list(np.abs(logprobs[range(len(logprobs)), row["tokens"]].numpy() - row["logprobs"]))
    assert np.mean(moved) > 0.1
    if engine.settings.get("dtype") != "bfloat16":  # There, rounding changes a token now and then.
        ours = rows_of(train("builtin", **settings, sampler="builtin"))
        assert method != "ctrl-r" or any(any(row["guide_logratio"]) for row in ours)
        for theirs, row in zip(rows_of(run), ours, strict=True):
            assert theirs == {
                name: pytest.approx(value, abs=2e-3) if _is_number(value) else value for name, value in row.items()
            }


def _is_number(value):
    return isinstance(value[0] if isinstance(value, list) and value else value, float)


def test_requests_end_as_with_the_builtin_sampler(engine, tiny_data):
    plain = Request(as_tokens([tiny.BOS, 7, 4, 8, 8, 8, 11]), 30, 9, 1.3, seed=2**63 - 1, stop_ids=frozenset({5}))
    requests = [plain, replace(plain, count=2, temperature=0), replace(plain, until=lambda so_far: so_far[-1] == 4)]
    results = []
    for name in ("vllm", "builtin"):
        recipe = resolve(EvalConfig, engine.settings, {"data": tiny_data, "sampler": name})
        with samplers.samplers_for(recipe, {POLICY: ModelSource(recipe.model)}) as own:
            results.append([sample for samples in own[POLICY].sample(requests) for sample in samples])
    same = [(a, b) for a, b in zip(*results, strict=True) if np.array_equal(a.tokens, b.tokens)]
    assert len(same) >= 62 * (1 if engine.gap < 0.01 else 0.5)
    for theirs, ours in same:
        assert theirs.cut_off == ours.cut_off
        assert np.abs([theirs.logprobs - ours.logprobs, theirs.entropy - ours.entropy]).mean() < engine.gap


@pytest.mark.parametrize("lora", [0, 2])
def test_the_engine_sleeps_during_each_update_and_a_resume_is_exact(started, train, monkeypatch, lora):
    asleep, apply = [], Optimizer.apply
    monkeypatch.setattr(Optimizer, "apply", lambda *a: asleep.append(len(started[-1].asleep)) or apply(*a))
    whole = train("whole", lora=lora)
    assert asleep == [2, 2] and started[0].calls[-1] == "shutdown"
    assert ("reload_weights" in started[0].calls) == (not lora)
    train(steps=1, lora=lora)
    assert_same_run(train(lora=lora, sampler=None).folder, whole.folder)
    assert len(started) == 3


@pytest.mark.parametrize("lora", [0, 2])
def test_a_verifier_shares_the_engine(started, train, tmp_path, lora):
    cycle = {"feedback.generator_steps": 1, "feedback.rounds": 1, "loss.entropy": 0.001, "lr": 3e-3, **PROMPTS}
    run = train(method="stride-feedback", model=warmed_up(tmp_path), lora=lora, steps=5, max_new_tokens=12, **cycle)
    assert len({line["phase"] for line in metrics(run.folder)}) > 1
    assert all(line["logprob_gap"] < 1e-4 for line in metrics(run.folder))


def test_a_frozen_model_on_the_shared_engine_is_sampled_without_the_policys_adapter(started, tiny_model):
    settings = ModelSettings(model=str(tiny_model), device="cpu")
    source = ModelSource(settings)
    specs = {POLICY: ActorSpec(source, LearnerSettings(lora=2)), "frozen": ActorSpec(source)}
    shared = Colocated(settings, [source, source], lora=2, trains=True)
    services = {name: LocalService(shared, source, DEFAULT_CORRECTION) for name in specs}
    actors = load_actors(specs, settings, 1.0, services=services)
    torch.manual_seed(0)
    for weight in actors[POLICY].model.trainable().values():
        weight.data.normal_(std=0.3)
    actors[POLICY].sampler.publish()

    def distance_from_base(name):
        prompt = as_tokens([tiny.BOS, 7, 4])
        [[sample]] = actors[name].sampler.sample([Request(prompt, 1, 8, 1.0, 0)])
        base = tiny.plain_logprobs(tiny.plain_model(tiny_model), prompt, sample.tokens).detach()
        return np.abs(base[range(8), sample.tokens].numpy() - sample.logprobs).mean()

    assert distance_from_base(POLICY) > 0.1
    assert distance_from_base("frozen") < 1e-4
    assert distance_from_base(POLICY) > 0.1


def test_a_checkpoint_is_evaluated_and_takes_a_new_adapter(engine, train, tiny_data):
    checkpoint = train("first", **engine.settings, lora=2, steps=1, lr=0.1, sampler="builtin").folder
    settings = engine.settings | {"model": checkpoint / "checkpoints/step-000001"}
    assert all(line["logprob_gap"] < engine.gap for line in metrics(train(**settings, lora=2).folder))
    [result] = stridewise.evaluate(data=tiny_data, max_new_tokens=4, sampler="vllm", settings=settings)
    assert result.problems == 10


def test_a_guide_that_reads_hidden_states_keeps_the_builtin_sampler(started, train):
    run = train(method="ctrl-r-learned")
    assert all(line["logprob_gap"] < 1e-4 for line in metrics(run.folder))


def test_an_engine_that_ignores_the_adapter_or_the_weights_is_refused(started, train, monkeypatch):
    def zeroed(number, tensors, *more, **options):
        return SimpleNamespace(id=number, tensors={name: 0 * tensor for name, tensor in tensors.items()})

    monkeypatch.setattr(engine_standin.MODULES["vllm.lora.lora_model"]["LoRAModel"], "from_lora_tensors", zeroed)
    monkeypatch.setattr(engine_standin.LLMEngine, "collective_rpc", lambda *_, **__: None)
    for lora, message in ((2, "does not apply an adapter"), (0, "differ from transformers'")):
        with pytest.raises(stridewise.InputError, match=message):
            train(lora=lora)


def test_weights_are_sent_in_the_engines_dtypes_and_torch_keeps_its_threads(started, train):
    """The stand-in refuses a weight of another dtype than its own, and leaves torch with one thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        run = train(dtype="bfloat16", steps=1)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
    assert "reload_weights" in started[0].calls and metrics(run.folder)[0]["logprob_gap"] < 0.03


@pytest.mark.parametrize(
    ("hybrid", "arguments", "sequences"), [(False, {}, 256), (True, {}, 16), (True, {"max-num-seqs": 40}, 40)]
)
def test_the_engine_gets_a_batch_size_and_the_users_arguments(
    started, train, monkeypatch, hybrid, arguments, sequences
):
    monkeypatch.setattr(engine_standin.EngineArgs, "is_hybrid", hybrid)
    train(steps=1, cache_gb=2, vllm_args=arguments | {"enforce_eager": False})
    passed = started[0].vllm_config.arguments
    assert passed.max_num_seqs == sequences and passed.enforce_eager is False


@pytest.mark.parametrize("name", ["kv-cache-dtype", "quantization", "spec_method", "tensor_parallel_size", "dtype"])
def test_an_argument_that_would_bias_or_break_sampling_is_refused(started, train, name):
    with pytest.raises(stridewise.InputError, match=f"Leave out vllm_args.{name.replace('-', '_')}: "):
        train(vllm_args={name: "2"})
    assert not started


def test_check_and_verify_take_the_sampler(started, cli, tiny_model, tiny_data, tmp_path):
    (tmp_path / "steps.jsonl").write_text(json.dumps({"problem": "say 1 ?", "steps": ["so 1"], "label": -1}))
    flags = ["--model", tiny_model, "--max-new-tokens", 4, "--sampler", "vllm", "--set", "device=cpu"]
    assert cli("check", "--data", tiny_data, "--prompts", 2, *flags)[0] == 0
    assert cli("verify", "--data", tmp_path / "steps.jsonl", *flags)[0] == 0
    assert [engine.calls[-1] for engine in started] == ["shutdown"] * 2


@pytest.mark.parametrize("command", ["train", "eval", "audit", "verify", "check"])
@pytest.mark.parametrize("version", [None, "0.11.2"])
def test_a_missing_or_old_engine_gets_one_line_before_anything_is_read(cli, monkeypatch, tmp_path, command, version):
    monkeypatch.setattr(installed, "installed_version", lambda: version)
    out = ["--out", tmp_path / "run"] if command == "train" else []
    code, _, error = cli(command, "--model", "no/model", "--data", "no.jsonl", "--sampler", "vllm", *out)
    assert code == 2 and len(error.strip().splitlines()) == 1
    assert (version or "not installed") in error and 'Run: python -m pip install "vllm>=' in error


def test_the_extra_has_the_supported_range(request):
    project = tomllib.loads((request.config.rootpath / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["vllm"] == [f"vllm{installed.SUPPORTED}"]


def test_what_the_engine_cannot_serve_is_refused(started, train, monkeypatch):
    with pytest.raises(stridewise.InputError, match="sample_ahead needs a server"):
        train(sample_ahead=True)
    with pytest.raises(stridewise.InputError, match="alone, or only addresses"):
        train(sampler="vllm,builtin")
    monkeypatch.setattr(samplers, "launched", lambda: (0, 2))
    with pytest.raises(stridewise.InputError, match="Under torchrun, start `vllm serve`"):
        train()


@pytest.mark.parametrize(
    ("device", "version", "given", "before", "chosen"),
    [
        ("cuda", "0.36.0", {}, None, ("vllm",)),
        ("cuda", "0.36.0", {"method": "ctrl-r"}, None, ("vllm",)),
        ("cuda", "0.36.0", {"method": "ctrl-r-learned"}, None, None),
        ("cuda", "0.36.0", {"dtype": "float32"}, None, None),
        ("cuda", "0.36.0", {"sampler": "none"}, None, ("vllm",)),
        ("cuda", "0.36.0", {"sampler": "builtin"}, {"sampler": ["vllm"]}, ("builtin",)),
        ("cuda", "0.36.0", {}, {"sampler": None}, None),
        ("cuda", "0.11.2", {}, None, None),
        ("cuda", None, {}, None, None),
        ("cpu", "0.36.0", {}, None, None),
    ],
)
def test_the_default_is_for_new_work_on_a_gpu(started, monkeypatch, tiny_model, device, version, given, before, chosen):
    monkeypatch.setattr(models, "chosen_device", lambda _: torch.device(device))
    monkeypatch.setattr(installed, "installed_version", lambda: version)
    recipe = resolve(TrainConfig, {"model": tiny_model, "data": "arithmetic", "dtype": "bfloat16"}, given)
    previous = before and Manifest("train", before, {})
    assert samplers.with_sampler(recipe, ModelSource(recipe.model), previous).sampler.sampler == chosen
