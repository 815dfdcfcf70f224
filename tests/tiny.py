"""Tiny random models, and groups made by hand."""

import json

import numpy as np

from stridewise.core.arrays import as_tokens
from stridewise.core.problems import Message, Problem
from stridewise.core.rollouts import Group, Rollout
from stridewise.core.verdicts import Reason, Verdict

WORDS = ["<unk>", "<s>", "</s>", "0", "1", "2", "3", "say", "now", "so", "and", "?"]
UNKNOWN, BOS, EOS = 0, 1, 2
PROBLEM = Problem("a test", (Message("user", "say 1 ?"),), "1")
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": _EXPERTS,
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, **_WINDOWS},
    "gemma2": {"final_logit_softcapping": 1.5, **_WINDOWS},
    "gemma3_text": _WINDOWS,
    "gemma4_text": {
        "final_logit_softcapping": 1.5,
        "global_head_dim": 8,
        "vocab_size_per_layer_input": len(WORDS),
        "hidden_size_per_layer_input": 8,
        **_WINDOWS,
    },
}
"""What `save_model` needs beyond SIZES for some architectures."""


def devices():
    """To parametrize a test by. Each device has a marker of its name."""
    import pytest
    import torch

    present = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    return [
        pytest.param(name, marks=[getattr(pytest.mark, name), pytest.mark.skipif(not here, reason=f"no {name} device")])
        for name, here in present.items()
    ]


def tokenizer(template=None, words=WORDS):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.WhitespaceSplit(),
            pre_tokenizers.Split("{", "merged_with_previous"),
            pre_tokenizers.Split("}", "isolated"),
        ]
    )
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    specials = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **specials)


def save_model(folder, kind="llama", template=None, generation=None, dtype="float32", **config):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **(SIZES | config)))
    for name, weight in model.named_parameters():
        if kind.startswith("qwen3_5") and name.endswith("A_log"):  # Else it forgets its state within a token or two.
            weight.data.fill_(-3)
    model.generation_config.update(**(generation or {}))
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    if kind == "qwen2":  # AutoTokenizer insists on Qwen's own class there, which needs a byte-level vocabulary
        from transformers import Qwen2Tokenizer

        Qwen2Tokenizer(vocab={"<|endoftext|>": 0, "a": 1, "1": 2}, merges=[]).save_pretrained(folder)
    return folder


def save_problems(file, count=10):
    rows = [{"question": "now " * (n // 2) + f"say {n % 2} ?", "answer": str(n % 2)} for n in range(count)]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def network(folder, dtype="float32", device="cpu", **training):
    from stridewise.engine.model.model import load_model
    from stridewise.engine.model.source import ModelSource
    from stridewise.engine.settings import LearnerSettings, ModelSettings

    settings = ModelSettings(model=str(folder), dtype=dtype, device=device)
    loaded = load_model(ModelSource(settings), settings, LearnerSettings(**training))
    loaded.module.to(device)
    return loaded


def loss(max_new_tokens=12, **settings):
    from stridewise.methods.losses import LossSettings, build_loss

    return build_loss(LossSettings(**settings), max_new_tokens)


def plain_model(folder):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def plain_logprobs(model, prompt, tokens, temperature=1.0):
    """[tokens, vocabulary], by an ordinary forward pass."""
    import torch

    logits = model(torch.from_numpy(np.concatenate([prompt, tokens]))[None]).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def rollout(tokens, reward=0.0, correct="by reward", entropy=None, mask=None, **fields):
    correct = {1: True, 0: False}.get(reward) if correct == "by reward" else correct
    reason = {True: Reason.RIGHT, False: Reason.WRONG, None: Reason.SCORED}[correct]
    return Rollout(
        tokens=as_tokens(tokens),
        mask=np.ones(len(tokens), bool) if mask is None else np.array(mask, bool),
        logprobs=np.zeros(len(tokens)),
        entropy=np.ones(len(tokens)) if entropy is None else np.array(entropy, float),
        verdict=Verdict(Reason.GRADER_ERROR if reward is None else reason, reward),
        **fields,
    )


def group(rollouts, prompt=(BOS, 7, 4)):
    return Group(PROBLEM, as_tokens(prompt), tuple(rollouts))


def random_groups(seed, groups=3, size=4, longest=12, masked=True):
    """Random tokens, entropies, rewards and masks. The first token of a response is always the policy's."""
    rng = np.random.default_rng(seed)

    def one():
        length = rng.integers(1, longest + 1)
        mask = np.append(True, rng.random(length - 1) < (0.8 if masked else 1))
        return rollout(
            rng.integers(3, 6, length), float(rng.integers(2)), entropy=rng.exponential(size=length), mask=mask
        )

    return [group([one() for _ in range(size)], rng.integers(3, 12, rng.integers(1, 9))) for _ in range(groups)]


def stored_weights(folder):
    from safetensors.torch import load_file

    return load_file(folder / "model.safetensors")
