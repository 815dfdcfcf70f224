"""The optimizer and LoRA settings of a TRL or verl script mean what they mean there."""

import json

import pytest
import tiny
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from runs_helpers import assert_same_run, metrics
from transformers import get_scheduler

import stridewise
from stridewise.config.configs import TrainConfig
from stridewise.config.resolve import resolve
from stridewise.core.ranks import ALONE
from stridewise.engine.learner.optimizer import Optimizer
from stridewise.engine.settings import LearnerSettings, LoraSettings


@pytest.fixture
def options(tiny_model, tiny_data):
    return {"model": tiny_model, "data": tiny_data, "prompts": 4, "group_size": 4, "max_new_tokens": 6, "lr": 1e-2}


@pytest.mark.parametrize("warmup", [0, 3])
@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_after_the_warm_up_the_steps_are_those_of_transformers(schedule, warmup):
    ours, theirs = torch.nn.Parameter(torch.ones(3)), torch.nn.Parameter(torch.ones(3))
    own = {"lr_schedule": schedule, "warmup_steps": warmup, "adam_betas": "0.5,0.8", "max_grad_norm": 0}
    optimizer = Optimizer({"w": ours}, LearnerSettings(lr=0.1, steps=9, **own), ALONE)
    adam = torch.optim.AdamW([theirs], lr=0.1, betas=(0.5, 0.8), weight_decay=0)
    scheduler = get_scheduler(schedule, adam, warmup, 9)
    for step in range(1, 10):
        before = ours.detach().clone(), theirs.detach().clone()
        ours.grad, theirs.grad = (torch.tensor([1.0, -step, (-2) ** step]) for _ in range(2))
        optimizer.apply(step)
        adam.step()
        scheduler.step()
        if step > warmup:
            torch.testing.assert_close(ours - before[0], theirs - before[1])


def test_a_decaying_run_resumes_but_is_not_lengthened(options, tmp_path):
    options |= {"lr_schedule": "linear", "save_every": 2, "out": tmp_path}
    stridewise.train(**options, steps=4)
    assert [line["lr"] for line in metrics(tmp_path)] == pytest.approx([0.01, 0.0075, 0.005, 0.0025])
    assert stridewise.train(**options, steps=4).steps == 4
    with pytest.raises(stridewise.InputError, match=r"lr_schedule=linear toward steps=4.*from_checkpoint="):
        stridewise.train(**options, steps=6)


def test_epochs_follow_from_the_data(options, tmp_path, cli):
    """There are ten problems, and four to a step."""
    assert stridewise.train(**options, epochs=0.8, out=tmp_path / "run").steps == 2
    assert stridewise.train(**options, epochs=1, out=tmp_path / "run").steps == 3
    assert_same_run(tmp_path / "run", stridewise.train(**options, steps=3, out=tmp_path / "steps").folder)
    assert json.loads((tmp_path / "run/run.json").read_text())["settings"]["steps"] == 3
    with pytest.raises(stridewise.InputError, match="Raise epochs="):
        stridewise.train(**options, epochs=0.5, out=tmp_path / "run")

    (tmp_path / "r.toml").write_text(f'model = "{options["model"]}"\ndata = "{options["data"]}"\nsteps = 50\n')
    status, printed, _ = cli("sft", tmp_path / "r.toml", "--epochs", 2, "--out", tmp_path / "sft", "--json")
    assert (status, json.loads(printed)["steps"]) == (0, 3)
    status, _, said = cli("sft", tmp_path / "r.toml", "--epochs", 2, "--steps", 2, "--out", tmp_path / "both")
    assert (status, "Both steps and epochs" in said) == (2, True)


@pytest.mark.parametrize(
    "fields",
    [{}, {"target_modules": "all-linear", "lora_alpha": 3}, {"target_modules": ["up_proj", "0.self_attn.k_proj"]},
     {"use_rslora": True, "task_type": "CAUSAL_LM"}],
)  # fmt: skip
def test_a_lora_config_adapts_and_scales_as_peft_does(tiny_model, fields):
    def scalings(module):
        return {name: layer.scaling["default"] for name, layer in module.named_modules() if hasattr(layer, "lora_A")}

    recipe = resolve(TrainConfig, {"model": "m", "data": "d", "lora": LoraConfig(r=2, **fields)}).learner
    ours = tiny.network(tiny_model, **recipe.model_dump(include=set(LoraSettings.model_fields))).module
    theirs = get_peft_model(tiny.plain_model(tiny_model), LoraConfig(r=2, **fields)).base_model.model
    assert scalings(ours) == pytest.approx(scalings(theirs))
    assert recipe.lr == pytest.approx(1e-5)


def test_no_field_of_a_lora_config_is_dropped_in_silence(options, tmp_path, capsys):
    for config, named in (
        (LoraConfig(use_dora=True), "use_dora=True"),
        (LoraConfig(modules_to_save=["lm_head"], bias="all"), "bias='all', modules_to_save"),
        (LoraConfig(init_lora_weights=False), "init_lora_weights"),
        (LoraConfig(target_modules=r".*\.q_proj"), "regular expression"),
        (IA3Config(), "IA3Config"),
        (LoraConfig(target_modules=["q_proj", "v_prog"]), "'v_prog' matches no layer.*'v_proj'"),
        (LoraConfig(target_modules=["lm_head"]), "'lm_head' is not a linear layer inside"),
    ):
        with pytest.raises(stridewise.InputError, match=named):
            stridewise.train(**options, lora=config, out=tmp_path / "run")
    with pytest.raises(stridewise.InputError, match="Give lora="):
        stridewise.train(**options, settings={"lora_alpha": 4}, out=tmp_path / "run")
    config = LoraConfig(lora_dropout=0.05)
    stridewise.train(**options, lora=config, steps=2, settings={"dtype": "bfloat16"}, out=tmp_path / "run")
    assert capsys.readouterr().err.count("lora_dropout=0.05 is not applied") == 1
    assert metrics(tmp_path / "run")[1]["logprob_gap"] < 0.02
