"""The precisions in which the benchmarks run TRL. Its fastest is the baseline, and that depends on the machine."""

PRECISIONS = ("float32", "mixed", "bfloat16")
"""With "mixed", weights are float32 and matmuls have 16 bits, as in Stridewise. With "bfloat16" the weights are too.

That last one is other training, since most of an update at a rate for RL is lost when it is rounded to such a weight.
"""


def has_bfloat16():
    import torch

    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def precisions_to_try():
    """Return those with float32 weights that may be the fastest. On a CPU, casts can cost more than they save."""
    import torch

    if torch.cuda.is_available():
        return ["mixed"]
    return ["float32", "mixed"] if has_bfloat16() else ["float32"]


def config_for(precision):
    """Return the arguments of GRPOConfig that choose the device and the precision."""
    import torch

    has_16_bits = precision != "float32"
    return {
        "use_cpu": not torch.cuda.is_available(),
        "bf16": has_16_bits and has_bfloat16(),
        "fp16": has_16_bits and torch.cuda.is_available() and not has_bfloat16(),
        "model_init_kwargs": {"dtype": "bfloat16" if precision == "bfloat16" else "float32"},
    }
