"""Tables that say how each argument of GRPOConfig is handled. The tables in docs/trl.md are generated from them.

An argument that is in none of these tables, such as a new one in `transformers`, is refused unless it has its default
value. A key of a dict below can list several arguments, separated by spaces.
"""

# Arguments that take effect. Error messages use the config keys in backticks to name the argument behind a key.
TRANSLATED = {
    "output_dir": "`output`. Each run gets a new folder in `output_dir/rollgrove/`",
    "seed data_seed": "`seed`. `data_seed` must be unset or equal to `seed`",
    "model_init_kwargs": "`model.overrides`, the revision, and 4-bit loading. `dtype` sets `model.export_dtype`",
    "trust_remote_code": "`model.trust_remote_code`",
    "bf16 fp16": "`model.precision`. `bf16=False` gives fp32. Otherwise bf16 is used on hardware where it is fast",
    "use_cpu": "`model.device`",
    "disable_dropout": "Dropout is off with either value, and so is `lora_dropout`",
    "router_aux_loss_coef": "Must be 0 or unset",
    "shuffle_dataset": "`data.shuffle`",
    "chat_template_kwargs": "`data.chat_template_kwargs`",
    "max_prompt_length": "`data.max_prompt_tokens`. A longer prompt loses the start of its last user message",
    "num_generations": "`rollout.samples_per_prompt`",
    "max_completion_length": "`rollout.max_new_tokens`",
    "temperature": "`rollout.temperature`, also in evaluation",
    "top_p": "`rollout.top_p`, also in evaluation",
    "top_k": "`rollout.top_k`, also in evaluation",
    "max_tool_calling_iterations": "`episode.max_turns`, which is this value plus one",
    "per_device_train_batch_size gradient_accumulation_steps": "`train.prompts_per_update`",
    "generation_batch_size steps_per_generation": "`train.prompts_per_step`",
    "num_iterations": "`train.passes`",
    "max_steps num_train_epochs": "`train.steps`",
    "learning_rate": "`train.lr`",
    "lr_scheduler_type": (
        "`train.schedule`. Accepts `linear`, `cosine`, `cosine_with_min_lr`, `constant` or `constant_with_warmup`"
    ),
    "lr_scheduler_kwargs": "`train.min_lr_ratio`",
    "warmup_steps warmup_ratio": "`train.warmup_steps`",
    "optim": "Must be a variant of AdamW",
    "adam_beta1 adam_beta2": "`train.betas`",
    "weight_decay": "`train.weight_decay`",
    "max_grad_norm": "`train.max_grad_norm`",
    "loss_type": (
        "`algorithm.aggregation` and `algorithm.loss`. Accepts `dapo`, `bnpo`, `grpo`, `dr_grpo`, `luspo`, `cispo` "
        "or `sapo`"
    ),
    "importance_sampling_level": "`sequence` sets `algorithm.loss` to `gspo`",
    "epsilon": "`algorithm.clip_low`",
    "epsilon_high": "`algorithm.clip_high`",
    "delta": "`algorithm.dual_clip`",
    "sapo_temperature_pos": "`algorithm.sapo_tau_pos`",
    "sapo_temperature_neg": "`algorithm.sapo_tau_neg`",
    "off_policy_mask_threshold": "`algorithm.reject_above`, and it sets `algorithm.reject_by` to `opsm`",
    "multi_objective_aggregation": "`normalize_then_sum` sets `algorithm.advantage` to `gdpo`",
    "scale_rewards": "`algorithm.advantage_scale`",
    "beta": "`algorithm.kl_coef`",
    "use_bias_correction_kl": "`True` sets `algorithm.kl_estimator` to `k3_weighted`, and `False` sets it to `k3`",
    "entropy_coef": "`algorithm.entropy_coef`",
    "mask_truncated_completions": "`algorithm.mask_truncated`",
    "reward_weights": "The `weight` of each entry of `reward.functions`",
    "use_vllm": "`rollout.engine`",
    "vllm_importance_sampling_correction vllm_importance_sampling_mode": "`algorithm.importance`, if `use_vllm=True`",
    "vllm_importance_sampling_clip_max vllm_importance_sampling_cap": "`algorithm.importance_max`",
    "vllm_importance_sampling_clip_min": "`algorithm.importance_min`",
    "num_generations_eval": "`eval.samples_per_prompt`",
    "eval_on_start": "`eval.at_start`",
    "eval_strategy eval_steps eval_delay": "As in TRL",
    "load_best_model_at_end metric_for_best_model greater_is_better": (
        "`checkpoint.keep_best`. See [The best model](#the-best-model)"
    ),
    "logging_strategy logging_steps logging_first_step": "As in TRL, for `state.log_history`",
    "save_strategy save_steps save_total_limit save_only_model": "As in TRL",
    "report_to": "`log.trackers`. The trackers that are installed get rollgrove's metrics and step numbers",
    "run_name project": "`log.name` and `log.project`",
    "push_to_hub hub_model_id hub_token hub_private_repo hub_revision": "As in TRL",
    "hub_strategy": "Accepts `every_save` or `end`",
    "do_train do_eval do_predict resume_from_checkpoint": "Only read by your script, as in TRL",
    "rollgrove": "Overrides of rollgrove's config keys, applied last",
}

# Arguments for hardware, memory and speed. rollgrove decides these itself, and prints any that a script sets.
PLACEMENT = """
    per_device_eval_batch_size eval_accumulation_steps bf16_full_eval fp16_full_eval tf32 cast_lm_head_to_fp32
    gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing activation_checkpointing_kwargs
    torch_compile torch_compile_backend torch_compile_mode use_liger_kernel liger_kernel_config use_cache
    torch_empty_cache_steps auto_find_batch_size pad_to_multiple_of cache_implementation use_transformers_paged
    use_transformers_continuous_batching transformers_continuous_batching_config vllm_mode vllm_model_impl
    vllm_enable_sleep_mode vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout vllm_group_port
    vllm_gpu_memory_utilization vllm_max_model_length vllm_tensor_parallel_size accelerator_config parallelism_config
    dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
    dataloader_multiprocessing_context dataloader_in_order ddp_find_unused_parameters ddp_bucket_cap_mb
    ddp_broadcast_buffers ddp_static_graph ddp_backend ddp_timeout fsdp fsdp_config deepspeed ds3_gather_for_generation
    local_rank save_on_each_node average_tokens_across_devices
"""

# Arguments that only affect TRL's logging. Setting one gives a warning.
LOGGING = """
    trackio_space_id trackio_bucket_id trackio_static_space_id logging_dir log_level
    log_level_replica log_on_each_node logging_nan_inf_filter disable_tqdm include_num_input_tokens_seen
    skip_memory_metrics debug log_completions log_multimodal num_completions_to_print log_unique_prompts
    log_completions_hub_repo
"""

# Arguments that have no effect here, for example the parameters of an unsupported feature. Any that a
# script sets are printed before the run.
IGNORED = """
    entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target ref_model_mixup_alpha ref_model_sync_steps
    vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg
    remove_unused_columns dataloader_drop_last label_names length_column_name prediction_loss_only
    eval_do_concat_batches eval_use_gather_object include_for_metrics batch_eval_metrics overwrite_output_dir
    hub_always_push enable_jit_checkpoint
"""

# Arguments that must have their default values, with the reason.
UNSUPPORTED = {
    "min_p repetition_penalty generation_kwargs vllm_structured_outputs_regex": (
        "completions are sampled with temperature, top_p and top_k only"
    ),
    "top_entropy_quantile": "tokens are not selected by their entropy",
    "use_adaptive_entropy": "entropy_coef is constant",
    "sync_ref_model": "the KL reference does not change during a run",
    "adam_epsilon optim_args optim_target_modules": "the optimizer is plain AdamW with epsilon 1e-8",
    "ignore_data_skip restore_callback_states_from_checkpoint": (
        "a resumed run keeps its position in the data, and does not restore callback states"
    ),
}
