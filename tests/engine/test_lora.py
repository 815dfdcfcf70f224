"""The default adapter on mixtures of experts and Mamba hybrids, against plain transformers and PEFT."""

import numpy as np
import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file

from stridewise.core.arrays import as_tokens
from stridewise.core.rollouts import Rollout
from stridewise.core.samples import Request
from stridewise.engine.actors import sampler_for
from stridewise.engine.learner.learner import TorchLearner
from stridewise.engine.learner.scorer import TorchScorer
from stridewise.engine.model.export import write_adapter, write_model
from stridewise.engine.model.model import load_model
from stridewise.engine.model.source import ModelSource
from stridewise.engine.model.trained import Checkpoint
from stridewise.engine.settings import LearnerSettings, ModelSettings
from stridewise.runs.bases import Base
from stridewise.utils.errors import InputError

EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
QWEN = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
FAMILIES = {
    "gpt_oss": EXPERTS,
    "granitemoe": EXPERTS,
    "phimoe": EXPERTS,
    "llama4_text": EXPERTS | {"intermediate_size_mlp": 16},
    "qwen3_moe": QWEN,
    "qwen3_5_moe_text": QWEN
    | {"shared_expert_intermediate_size": 8, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "jamba": {"num_experts": 3, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "moe"], "num_hidden_layers": 3, "n_routed_experts": 3}
    | {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 8, "chunk_size": 8, "n_groups": 1}
    | {"moe_intermediate_size": 8, "moe_shared_expert_intermediate_size": 8},
}
SETTINGS = LearnerSettings(lora=2, lr=0.02)
PROMPT = as_tokens([1, 7, 4, 9])


def source_of(folder):
    return ModelSource(ModelSettings(model=str(folder)))


def checkpoint_in(folder, base):
    return Checkpoint(folder, Base(str(base), "", SETTINGS.model_dump()))


def logprobs(model, tokens):
    return tiny.plain_logprobs(model, PROMPT, tokens).detach()[np.arange(len(tokens)), tokens].numpy()


@pytest.mark.parametrize("kind", FAMILIES)
def test_every_expert_trains_and_the_sampler_the_learner_the_export_and_peft_agree(tmp_path, kind):
    base = tiny.save_model(tmp_path / "base", kind, **FAMILIES[kind])
    model = tiny.network(base, lora=2)
    learner = TorchLearner(model, SETTINGS, 1.0, None)
    groups = [
        g.with_rollouts(tiny.rollout(r.tokens, advantage=r.entropy) for r in g.rollouts)
        for g in tiny.random_groups(0, 2, 2)
    ]
    learner.update(groups, tiny.loss(), 1)
    assert all(weight.any() for weight in model.trainable().values()), "an adapter is never used"

    [[sample]] = sampler_for(model, None).sample([Request(PROMPT, 1, 4, 1.0, 0)])
    [scores] = TorchScorer(model).score([tiny.group([Rollout.of(sample)], PROMPT)], 1.0)
    assert abs(scores.logprobs - sample.logprobs).mean() < 1e-4
    learner.save(tmp_path)
    write_model(source_of(base), tmp_path / "merged", checkpoint_in(tmp_path, base))
    write_adapter(source_of(base), tmp_path / "adapter", checkpoint_in(tmp_path, base))
    merged, start = tiny.plain_model(tmp_path / "merged"), tiny.plain_model(base)
    wrapped = PeftModel.from_pretrained(tiny.plain_model(base), tmp_path / "adapter")
    for exported in (merged, wrapped, source_of(tmp_path / "adapter").load(torch.float32)):
        np.testing.assert_allclose(logprobs(exported, sample.tokens), sample.logprobs, atol=1e-4)
    for name, weight in start.named_parameters():
        if ".experts." in name and weight.ndim == 3:
            assert not torch.equal(weight, merged.get_parameter(name)), name


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe", "jamba"])
def test_a_checkpoint_of_pefts_own_all_linear_keeps_its_adapter(tmp_path, kind):
    base = tiny.save_model(tmp_path / "base", kind, **FAMILIES[kind])
    config = LoraConfig(r=2, lora_alpha=4, target_modules="all-linear", init_lora_weights=False)
    theirs = get_peft_model(tiny.plain_model(base), config).base_model.model
    stored = {name: weight.detach() for name, weight in theirs.named_parameters() if weight.requires_grad}
    save_file(stored, tmp_path / "weights.safetensors")
    save_file({}, tmp_path / "optimizer.safetensors")

    source = source_of(base)
    source.continue_from(tmp_path)
    resumed = load_model(source, ModelSettings(model=str(base), device="cpu"), SETTINGS)
    TorchLearner(resumed, SETTINGS, 1.0, lambda: None).load(tmp_path)
    assert resumed.trainable().keys() == stored.keys()
    exported = checkpoint_in(tmp_path, base).unmerged(tiny.plain_model(base), False)
    expected = logprobs(theirs, PROMPT)
    [scores] = TorchScorer(resumed).score([tiny.group([tiny.rollout(PROMPT)], PROMPT)], 1.0)
    np.testing.assert_allclose(scores.logprobs, expected, atol=1e-4)
    np.testing.assert_allclose(logprobs(exported, PROMPT), expected, atol=1e-4)


def test_a_target_that_peft_refuses_names_the_setting(tmp_path):
    base = tiny.save_model(tmp_path, "falcon_h1", **FAMILIES["falcon_h1"])
    with pytest.raises(InputError, match=r"out_proj.*lora_targets"):
        tiny.network(base, lora=2, lora_targets="out_proj")
