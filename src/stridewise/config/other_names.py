"""An unknown setting is answered with our name for TRL's or verl's, or with the nearest names."""

import difflib
from collections.abc import Collection

_OURS = {
    "model": "model_name_or_path model.path",
    "data": "train_dataset dataset train_files",
    "eval_data": "eval_dataset val_files",
    "reward": "reward_funcs custom_reward_function.path",
    "tools": "tool tool_config_path",
    "max_tool_calls": "max_tool_calling_iterations",
    "tool_result_chars": "max_tool_response_length",
    "method": "adv_estimator",
    "out": "output_dir default_local_dir",
    "steps": "max_steps total_training_steps",
    "epochs": "num_train_epochs total_epochs",
    "prompts": "batch_size train_batch_size generation_batch_size gradient_accumulation_steps",
    "group_size": "num_generations rollout.n",
    "max_new_tokens": "max_completion_length max_response_length max_tokens",
    "question_column": "prompt_key",
    "lr": "learning_rate",
    "lr_schedule": "lr_scheduler_type warmup_style",
    "warmup_steps": "lr_warmup_steps warmup_ratio lr_warmup_steps_ratio",
    "adam_betas": "adam_beta1 adam_beta2 betas",
    "max_grad_norm": "grad_clip clip_grad",
    "lora": "peft_config lora_rank lora_r",
    "lora_targets": "target_modules lora_target_modules",
    "dtype": "bf16 fp16 torch_dtype",
    "quantize": "load_in_4bit quantization_config",
    "optimizer": "optim",
    "vllm_args": "engine_kwargs",
    "gradient_checkpointing": "enable_gradient_checkpointing activation_checkpointing",
    "micro_batch_tokens": "per_device_train_batch_size ppo_micro_batch_size_per_gpu ppo_max_token_len_per_gpu",
    "sampler": "use_vllm vllm_server_base_url rollout.name",
    "eval_every": "eval_steps test_freq",
    "eval_samples": "num_generations_eval",
    "save_every": "save_steps save_freq",
    "keep_checkpoints": "save_total_limit max_actor_ckpt_to_keep",
    "keep_best": "load_best_model_at_end",
    "tracker": "report_to logger",
    "on_step": "callbacks",
    "loss.kind": "loss_type importance_sampling_level loss_mode",
    "loss.mean": "loss_agg_mode",
    "loss.kl": "beta kl_loss_coef kl_coef use_kl_loss",
    "loss.entropy": "entropy_coeff entropy_coef",
    "loss.clip_low": "epsilon clip_ratio clip_ratio_low",
    "loss.clip_high": "epsilon_high clip_ratio_high",
    "loss.updates": "num_iterations ppo_epochs",
    "loss.mini_batches": "ppo_mini_batch_size steps_per_generation",
    "loss.mask_cut_off": "mask_truncated_completions",
    "divide_by_std": "scale_rewards norm_adv_by_std_in_grpo",
}
"""Other trainers have these names for our settings. A key matches by its last one or two parts."""
_THEIRS = {theirs: ours for ours, names in _OURS.items() for theirs in names.split()}
_TRUNCATIONS = ("top_k", "top_p", "min_p", "repetition_penalty")


def explain_unknown(key: str, known: Collection[str]) -> str:
    parts = key.split(".")
    if parts[-1] in _TRUNCATIONS:
        return (
            f"'{key}' is not offered: it would sample from another distribution than the one that is trained. "
            "Lower the temperature instead."
        )
    unknown = f"There is no setting '{key}'."
    if parts[-1] == "reward_weights":
        return f"{unknown} Weight a reward where you name it: reward=[(function, 0.5)], or file.py:function=0.5."
    ours = _THEIRS.get(".".join(parts[-2:])) or _THEIRS.get(parts[-1])
    alike = [name for name in known if (ours or parts[-1]) in (name, name.rpartition(".")[2], name.partition(".")[0])]
    if ours and (alike or ours in ("out", "on_step")):
        return f"{unknown} Did you mean '{(*alike, ours)[0]}'? docs/start.md compares TRL's with ours."
    if alike or (alike := difflib.get_close_matches(key, known, n=3)):
        others = f" Or {' or '.join(map(repr, alike[1:3]))}?" if alike[1:] else ""
        return f"{unknown} Did you mean '{alike[0]}'?{others}"
    return f"{unknown} `stridewise settings` lists them all."
