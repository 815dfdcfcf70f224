"""The bound within which a faster pass counts as a model's own."""

import pytest
import torch

from stridewise.engine.model.agreement import agrees


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("offset", [0, -100])
def test_rounding_passes_and_other_logits_do_not_whatever_their_offset(dtype, offset):
    logits, noise = 3 * torch.randn(2, 1000, generator=torch.Generator().manual_seed(0))
    logits += offset
    assert agrees(lambda: [logits.to(dtype)], [logits], dtype)
    assert not agrees(lambda: [logits + 0.25 * noise], [logits], dtype)
