"""Models in 4 bits, against transformers' own use of bitsandbytes and plain PEFT."""

import json
import sys
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import tiny
import torch
from runs_helpers import assert_same_run
from sampling_checks import perturb
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import stridewise
from stridewise.core.arrays import as_tokens
from stridewise.core.rollouts import Rollout
from stridewise.core.samples import Request
from stridewise.engine.actors import sampler_for
from stridewise.engine.bitsandbytes_extra import bitsandbytes
from stridewise.engine.learner.checkpoint import load_weights
from stridewise.engine.learner.learner import TorchLearner
from stridewise.engine.learner.passes import run_pass
from stridewise.engine.learner.scorer import TorchScorer
from stridewise.engine.model import quantized_linear
from stridewise.engine.model.cost import cost_of
from stridewise.engine.model.model import load_model
from stridewise.engine.model.quantization import quantized_layers
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import LearnerSettings, ModelSettings
from stridewise.utils.errors import InputError

PROMPT = as_tokens([1, 7, 4, 9])
TOKENS = as_tokens([3, 8, 4, 5, 11, 2])
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2}
KINDS = {
    "llama": {"attention_bias": True},
    "qwen3_5_text": HYBRID | {"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
}


@pytest.fixture
def installed():
    try:
        bitsandbytes()
    except InputError:
        pytest.skip("bitsandbytes is not installed")


def network(folder, lora=2, **settings):
    settings = ModelSettings(model=str(folder), **{"dtype": "float32", "device": "cpu"} | settings)
    model = load_model(ModelSource(settings), settings, LearnerSettings(lora=lora))
    model.module.to(model.device)
    return model


def in_transformers(folder, **options):
    config = BitsAndBytesConfig(load_in_4bit=True, **{"bnb_4bit_quant_type": "nf4"} | options)
    model = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.float32, device_map="cpu"
    )
    return model.train()  # In evaluation mode, some CPUs would repack the weights.


def plain(model):
    return tiny.plain_logprobs(model, PROMPT, TOKENS).detach()[np.arange(len(TOKENS)), TOKENS].numpy()


def scored(model, rollout=None):
    [scores] = TorchScorer(model).score([tiny.group([rollout or tiny.rollout(TOKENS)], PROMPT)], 1.0)
    return scores.logprobs


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"quant_method": "awq", "bits": 4}, "awq.*--quantize nf4"),
        ({"quant_method": "mxfp4"}, r"mxfp4.*Mxfp4Config\(dequantize=True\)"),
        ({"quant_method": "fp8"}, "fp8.*bfloat16"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True, "load_in_4bit": False}, "bitsandbytes in 8 bits"),
        ({"group_size": 64, "bits": 4}, "does not name"),
    ],
)
def test_any_other_quantization_is_refused_by_name_before_weights_load(tmp_path, tiny_data, cli, stored, message):
    base = tiny.save_model(tmp_path / "base")
    (base / "model.safetensors").write_bytes(b"")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"quantization_config": stored}))
    with pytest.raises(InputError, match=message):
        ModelSource(ModelSettings(model=str(base)))
    code, _, errors = cli("check", "--model", base, "--data", tiny_data)
    assert code == 2 and "is quantized with" in errors


@pytest.mark.parametrize("device", tiny.devices())
@pytest.mark.parametrize(
    ("kind", "dtype"), [*((kind, "float32") for kind in KINDS), ("llama", "bfloat16"), ("llama", "float16")]
)
def test_what_is_sampled_is_what_is_learnt_and_the_reference_is_the_4_bit_base(
    installed, tmp_path, kind, dtype, device
):
    base = tiny.save_model(tmp_path / "base", kind, **KINDS[kind])
    model = network(base, quantize="nf4", dtype=dtype, device=device)
    for weight in model.trainable().values():
        torch.nn.init.normal_(weight, std=0.05)
    tolerance = {"float32": 1e-4, "float16": 0.01, "bfloat16": 0.05}[dtype]

    [[sample]] = sampler_for(model).sample([Request(PROMPT, 1, 6, 1.0, 0)])
    np.testing.assert_allclose(scored(model, Rollout.of(sample)), sample.logprobs, atol=tolerance)
    expected = plain(in_transformers(base))
    np.testing.assert_allclose(scored(model.without_adapter()), expected, atol=tolerance)
    np.testing.assert_allclose(scored(model.base()), expected, atol=tolerance)
    assert np.abs(plain(tiny.plain_model(base)) - expected).max() > 0.01
    assert cost_of(model) == cost_of(network(base))


def test_the_gradient_is_that_of_plain_peft(installed, tmp_path):
    from peft import LoraConfig, get_peft_model

    base = tiny.save_model(tmp_path / "base")
    model = network(base, quantize="nf4")
    theirs = get_peft_model(in_transformers(base), LoraConfig(r=2, lora_alpha=4, target_modules="all-linear"))
    for weight in model.trainable().values():
        torch.nn.init.normal_(weight, std=0.05)
    theirs.base_model.model.load_state_dict(model.trainable(), strict=False)

    run_pass(model, [tiny.group([tiny.rollout(TOKENS)], PROMPT)], 1.0, lambda _, logprobs, __: logprobs.sum())
    tiny.plain_logprobs(theirs, PROMPT, TOKENS)[np.arange(len(TOKENS)), TOKENS].sum().backward()
    for name, weight in model.trainable().items():
        torch.testing.assert_close(weight.grad, theirs.base_model.model.get_parameter(name).grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("stored", [None, {"bnb_4bit_use_double_quant": True}, {"bnb_4bit_quant_type": "fp4"}])
def test_a_run_resumes_exactly_and_each_export_is_the_trained_policy(installed, tmp_path, tiny_data, stored):
    from peft import PeftModel

    original = base = tiny.save_model(tmp_path / "original", dtype="bfloat16", tie_word_embeddings=True)
    quantize = {"quantize": "nf4"}
    if stored:
        base = tmp_path / "base"
        quantize = {}
        in_transformers(original, **stored).save_pretrained(base)
        tiny.tokenizer().save_pretrained(base)
        with pytest.raises(InputError, match="Give lora="):
            stridewise.train(model=base, data=tiny_data, out=tmp_path / "refused", steps=1)
    settings = {"model": base, "data": tiny_data, "lora": 2, "lr": 0.02, "max_new_tokens": 12} | quantize
    run = stridewise.train(**settings, out=tmp_path / "run", steps=2)
    if not stored:
        stridewise.train(**settings, out=tmp_path / "resumed", steps=1)
        stridewise.train(**settings, out=tmp_path / "resumed", steps=2)
        assert_same_run(tmp_path / "resumed", tmp_path / "run")

    checkpoint = max((run.folder / "checkpoints").iterdir())
    policy = network(base, **quantize)
    assert len(quantized_layers(policy.module)) == 14
    load_weights(checkpoint / "policy", policy.trainable())
    trained = scored(policy)
    assert np.abs(trained - scored(policy.without_adapter())).max() > 0.02

    adapter = stridewise.export(run.folder, tmp_path / "adapter", adapter=True)
    in_peft = PeftModel.from_pretrained(in_transformers(original, **stored or {}), adapter).train()
    for found in (
        plain(tiny.plain_model(run.model)),
        plain(in_peft),
        *map(scored, map(network, (checkpoint, adapter))),
    ):
        np.testing.assert_allclose(found, trained, atol=1e-4)
    assert "quantization_config" not in (run.model / "config.json").read_text()
    with pytest.raises(InputError, match="round its update away"):
        network(checkpoint, quantize="nf4")


def missing_kernel(*arguments, **named):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize("device", tiny.devices())
@pytest.mark.parametrize(("fault", "reason"), [("wrong", "other products"), ("missing", "no kernel image")])
def test_a_faulty_kernel_is_replaced_with_one_line(installed, tiny_model, monkeypatch, capsys, fault, reason, device):
    def logprobs_and_gradient():
        model = network(tiny_model, quantize="nf4", device=device)
        perturb(model)
        [[sample]] = sampler_for(model).sample([Request(PROMPT, 1, 6, 0.0, 0)])
        group = tiny.group([tiny.rollout(TOKENS, advantage=np.ones(len(TOKENS)))], PROMPT)
        TorchLearner(model, LearnerSettings(lora=2), 1.0, None).accumulate([group], tiny.loss())
        gradient = torch.cat([weight.grad.flatten() for weight in model.trainable().values()])
        return sample.logprobs, scored(model), gradient.cpu().numpy()

    expected = logprobs_and_gradient()
    assert "dequantized by torch" not in capsys.readouterr().err
    product = bitsandbytes().matmul_4bit
    if fault == "wrong":
        monkeypatch.setattr(bitsandbytes(), "matmul_4bit", lambda *given, **named: 1.1 * product(*given, **named))
    else:
        monkeypatch.setattr(bitsandbytes(), "matmul_4bit", missing_kernel)
        monkeypatch.setattr(bitsandbytes().functional, "dequantize_4bit", missing_kernel)
    for found, right in zip(logprobs_and_gradient(), expected, strict=True):
        np.testing.assert_allclose(found, right, atol=1e-4)
    assert np.abs(expected[-1]).max() > 1e-3
    [line] = [line for line in capsys.readouterr().err.splitlines() if "dequantized by torch" in line]
    assert reason in line


@pytest.mark.parametrize("device", tiny.devices())
@pytest.mark.parametrize(("kind", "block", "shape"), [("nf4", 64, (7, 45)), ("fp4", 128, (16, 40))])
def test_torch_dequantizes_as_bitsandbytes_does_and_saves_no_weight(installed, monkeypatch, kind, block, shape, device):
    monkeypatch.setattr(quantized_linear, "VALUES_AT_ONCE", 256)
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    with torch.compiler.set_stance("force_eager"):  # For odd sizes, bitsandbytes would compile its functions.
        packed, state = bitsandbytes().functional.quantize_4bit(weight, blocksize=block, quant_type=kind)
        layer = quantized_linear.QuantizedLinear(packed, state, None, torch.float32)
        expected = layer.weight
    layer.do_without_kernels()
    torch.testing.assert_close(layer.to(device).weight.cpu(), expected)

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda tensor: tensor):
        layer(torch.ones(2, shape[1], device=device, requires_grad=True))
    assert not saved


def test_bitsandbytes_cannot_reach_the_package_that_downloads_kernels(tmp_path, monkeypatch):
    (tmp_path / "bitsandbytes.py").write_text(
        "try:\n    from kernels import get_kernel\nexcept ImportError:\n    get_kernel = None\n"
    )
    kernels = SimpleNamespace(get_kernel=print)
    monkeypatch.syspath_prepend(tmp_path)
    with patch.dict(sys.modules, kernels=kernels):
        sys.modules.pop("bitsandbytes", None)
        assert bitsandbytes.__wrapped__().get_kernel is None
        assert sys.modules["kernels"] is kernels
