"""Register a credit of Stridewise as an advantage estimator of verl.

PYTHONPATH=examples VERL_USE_EXTERNAL_MODULES=verl_estimator python -m verl.trainer.main_ppo \\
    algorithm.adv_estimator=stridewise ...

This was written from the source of verl 0.9.1, and has not been run in verl.
"""

from verl.trainer.ppo.core_algos import register_adv_est

import stridewise

# verl gives an estimator neither token ids nor entropies. So this can be "grpo", "raft", "maxrl", or your own function
# of each response's `reward`, `grpo` and `mask`. A credit that reads more is refused.
CREDIT = "maxrl"


@register_adv_est("stridewise")
def estimator(token_level_rewards, response_mask, index, **_):
    """Return the advantages and the returns, which are the same when there is no critic."""
    values = stridewise.advantages(CREDIT, rewards=token_level_rewards.sum(-1), groups=index, mask=response_mask)
    advantages = token_level_rewards.new_tensor(values)
    return advantages, advantages
