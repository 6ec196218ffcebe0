# Every key of verl's PPO, DAPO and fully-async configs, 0.4 to 0.9.1, and of TTRL's.
# The tables in docs/verl.md are generated from this file.
#
# Each key is in one of four sections:
#   translated:  it becomes a rollgrove setting, or is checked against one.
#   unsupported: it is refused, unless it has one of the listed values.
#   placement:   it only affects speed, memory use or where the work runs. rollgrove chooses those itself.
#   ignored:     it has no effect on training in rollgrove, for another reason.
#
# arr. stands for actor_rollout_ref. Braces expand as in a shell, and a final .* covers a whole subtree.
# A key's own entry has priority over a subtree's, and a deeper subtree over a shallower one.

# key: [verl's default, what it becomes]
# Error messages use the rollgrove keys in backticks to tell the user which verl key to change.
translated:
  data.train_files: [~/data/rlhf/gsm8k/train.parquet, "`data.train`"]
  data.val_files: [~/data/rlhf/gsm8k/test.parquet, "`data.eval`"]
  data.prompt_key: [prompt, "`data.prompt_column`"]
  data.image_key: [images, "`data.image_column`"]
  data.mm_processor_kwargs.*: [null, "`model.processor_kwargs`"]
  data.reward_fn_key: [data_source, The dataset column that chooses the built-in reward function]
  data.suffix_prompt: [null, "`data.prompt_template`. The text is added to the last user message"]
  data.apply_chat_template_kwargs.*: [null, "`data.chat_template_kwargs`"]
  data.max_prompt_length: [512, "`data.max_prompt_tokens`"]
  data.max_response_length: [512, "`rollout.max_new_tokens`"]
  data.filter_overlong_prompts: [false, "`true` sets `data.overlong` so that overlong prompts are dropped"]
  data.truncation: [error, "`data.overlong`. With `error`, an overlong prompt is refused. With the other values, it is truncated"]
  data.train_batch_size: [1024, "`train.prompts_per_step`"]
  data.gen_batch_size: [null, "With the DAPO module, the number of prompts in a generation batch"]
  data.shuffle: [true, "`data.shuffle`"]
  data.seed: [null, "`seed`"]
  data.trust_remote_code: [false, "`model.trust_remote_code`"]
  data.tokenizer: [null, "Must be the model's path"]
  arr.model.path: [~/models/deepseek-llm-7b-chat, "`model.path`"]
  arr.model.{tokenizer_path,hf_config_path}: [null, "Must be the model's path"]
  arr.model.trust_remote_code: [false, "`model.trust_remote_code`"]
  arr.model.override_config.*: [null, "`model.overrides`. Dropout must be 0"]
  arr.model.lora_rank: [0, "`model.lora.rank`"]
  arr.model.lora_alpha: [16, "`model.lora.alpha`"]
  arr.model.target_modules: [all-linear, "`model.lora.targets`"]
  arr.model.target_parameters: [null, "Added to `model.lora.targets`. It names the fused weights of experts"]
  arr.model.exclude_modules: [null, "May only name parts outside the decoder, such as `.*visual.*`"]
  arr.model.lora_adapter_path: [null, "`model.lora.adapter`"]
  arr.model.lora.rank: [0, "`model.lora.rank`, under Megatron"]
  arr.model.lora.alpha: [32, "`model.lora.alpha`, under Megatron"]
  arr.actor.freeze_vision_tower: [false, "`model.train_vision`, which is its opposite, if the data has images"]
  arr.model.lora.freeze_{vision_model,vision_projection}: [true, "`model.train_vision`, under Megatron's LoRA. The two must agree"]
  arr.actor.{,megatron.,veomni.}router_replay.mode: [disabled, "`R2` and `R3` set `train.routing_replay`"]
  arr.rollout.enable_rollout_routing_replay: [false, "Follows from `R3`"]
  arr.actor.fsdp_config.model_dtype: [fp32, "`model.export_dtype`. The weights are trained in fp32"]
  arr.actor.ppo_mini_batch_size: [256, "`train.prompts_per_update`"]
  arr.actor.ppo_epochs: [1, "`train.passes`"]
  arr.actor.shuffle: [false, "Must be false, if a step has several updates"]
  arr.actor.grad_clip: [1.0, "`train.max_grad_norm`"]
  arr.actor.optim.lr: [1.0e-6, "`train.lr`"]
  arr.actor.optim.betas: [[0.9, 0.999], "`train.betas`"]
  arr.actor.optim.weight_decay: [0.01, "`train.weight_decay`"]
  arr.actor.optim.lr_scheduler_type: [constant, "`train.schedule`"]
  arr.actor.optim.lr_warmup_steps: [-1, "`train.warmup_steps`"]
  arr.actor.optim.lr_warmup_steps_ratio: [0.0, "`train.warmup_steps`, as a fraction of the run"]
  arr.actor.optim.min_lr_ratio: [0.0, "`train.min_lr_ratio`"]
  arr.actor.optim.min_lr: [0.0, "`train.min_lr_ratio`, under Megatron"]
  arr.actor.optim.num_cycles: [0.5, "Must be 0.5 with a cosine schedule"]
  arr.actor.optim.lr_decay_steps: [null, "Must be null, if the learning rate decays"]
  arr.actor.policy_loss.loss_mode: [vanilla, "`algorithm.loss`. Accepts `vanilla`, `gspo`, `cispo`, `dppo_tv`, `dppo_kl` or `sapo`"]
  arr.actor.tau_pos: [1.0, "`algorithm.sapo_tau_pos`"]
  arr.actor.tau_neg: [1.05, "`algorithm.sapo_tau_neg`"]
  arr.actor.clip_ratio: [0.2, "The fallback for `clip_ratio_low` or `clip_ratio_high`, if that key is null"]
  arr.actor.clip_ratio_low: [0.2, "`algorithm.clip_low`"]
  arr.actor.clip_ratio_high: [0.2, "`algorithm.clip_high`"]
  arr.actor.clip_ratio_c: [3.0, "`algorithm.dual_clip`"]
  arr.actor.loss_agg_mode: [token-mean, "`algorithm.aggregation`"]
  arr.actor.loss_scale_factor: [null, "With `seq-mean-token-sum-norm`, must be unset or equal to `max_response_length`"]
  arr.actor.entropy_coeff: [0, "`algorithm.entropy_coef`"]
  arr.actor.use_kl_loss: [false, "`true` sets `algorithm.kl_in` to `loss`"]
  arr.actor.kl_loss_coef: [0.001, "`algorithm.kl_coef`"]
  arr.actor.kl_loss_type: [low_var_kl, "`algorithm.kl_estimator`"]
  arr.actor.use_rollout_log_probs: [true, "In an async run, `false` means that `algorithm.importance` is not set to `bypass`"]
  arr.actor.tis_imp_ratio_cap: [-1, "`algorithm.importance_max`. A value above 0 gives each token an importance weight, capped at that value"]
  arr.ref.model.path: [null, "`algorithm.kl_reference`, if it is not the actor's path"]
  arr.rollout.n: [1, "`rollout.samples_per_prompt`"]
  arr.rollout.temperature: [1.0, "`rollout.temperature`"]
  arr.rollout.top_p: [1, "`rollout.top_p`"]
  arr.rollout.top_k: [-1, "`rollout.top_k`"]
  arr.rollout.seed: [42, "`seed`, if verl's `data.seed` is not set"]
  arr.rollout.max_model_len: [null, Must leave room for prompt and response]
  arr.rollout.name: [vllm, "`rollout.engine`"]
  arr.rollout.tensor_model_parallel_size: [2, "`vllm.tensor_parallel`"]
  arr.rollout.val_kwargs.do_sample: [false, "If the script sets `false`, `eval.temperature` is 0 (greedy)"]
  arr.rollout.val_kwargs.temperature: [0, "`eval.temperature`"]
  arr.rollout.val_kwargs.n: [1, "`eval.samples_per_prompt`"]
  arr.rollout.val_kwargs.top_p: [1.0, "`eval.top_p`"]
  arr.rollout.val_kwargs.top_k: [-1, "`eval.top_k`"]
  algorithm.adv_estimator: [gae, "`algorithm.advantage`. Accepts `gae`, `grpo`, `gdpo`, `rloo`, `remax`, `reinforce_plus_plus` or `reinforce_plus_plus_baseline`"]
  algorithm.norm_adv_by_std_in_grpo: [true, "`algorithm.advantage_scale`"]
  algorithm.gdpo_reward_keys: [null, "`algorithm.gdpo_fields`"]
  algorithm.gdpo_reward_weights: [null, "The weights in `algorithm.gdpo_fields`"]
  algorithm.gamma: [1.0, "`algorithm.gamma`"]
  algorithm.lam: [1.0, "`algorithm.lam`"]
  algorithm.use_kl_in_reward: [false, "`true` sets `algorithm.kl_in` to `reward`"]
  algorithm.kl_penalty: [kl, "`algorithm.kl_estimator`"]
  algorithm.kl_ctrl.kl_coef: [0.001, "`algorithm.kl_coef`"]
  algorithm.kl_ctrl.type: [fixed, "With `adaptive`, the keys `target_kl` and `horizon` are used"]
  algorithm.kl_ctrl.target_kl: [0.1, "`algorithm.kl_target`"]
  algorithm.kl_ctrl.horizon: [10000, "`algorithm.kl_horizon`"]
  algorithm.filter_groups.enable: [false, Dynamic sampling]
  algorithm.filter_groups.metric: [reward, "`algorithm.resample_by`"]
  algorithm.filter_groups.max_num_gen_batches: [0, "`algorithm.max_resamples`"]
  algorithm.rollout_correction.bypass_mode: [false, "`true` sets `algorithm.importance` to `bypass`. In an async run, the default is `true`"]
  algorithm.rollout_correction.rollout_is: [null, "`algorithm.importance_level`"]
  algorithm.rollout_correction.rollout_is_threshold: [2.0, "`algorithm.importance_max`. With a range such as `0.5_2.0`, importance weights outside it are set to 0"]
  algorithm.rollout_correction.rollout_rs: [null, "`algorithm.reject_by`. Accepts one of the `seq_` rules, or `geometric` or `sequence` of verl 0.7.0"]
  algorithm.rollout_correction.rollout_rs_threshold: [null, "`algorithm.reject_above` and `algorithm.reject_below`. A k1 rule gets the logarithms of the ratios"]
  algorithm.rollout_correction.rollout_rs_threshold_lower: [null, "The lower ratio, with `geometric` or `sequence`"]
  algorithm.rollout_is: [false, "`algorithm.importance`, in verl 0.6.0"]
  algorithm.rollout_is_mode: [truncate, "`algorithm.importance`"]
  algorithm.rollout_is_level: [token, "`algorithm.importance_level`"]
  algorithm.rollout_is_threshold: [null, "`algorithm.importance_max`"]
  algorithm.rollout_is_threshold_lower: [null, "`algorithm.importance_min`"]
  critic.enable: [null, "Must not be `false` if `adv_estimator` is `gae`"]
  critic.optim.lr: [1.0e-5, "`critic.lr`"]
  critic.cliprange_value: [0.5, "`critic.clip`"]
  critic.model.path: [null, "`critic.path`, if it is not the actor's path"]
  critic.model.tokenizer_path: [null, "Must be the actor's or the critic's path"]
  critic.{ppo_mini_batch_size,ppo_epochs,loss_agg_mode}: [null, "Must be the actor's"]
  critic.optim.weight_decay: [0.01, "Must be the actor's"]
  critic.optim.betas: [[0.9, 0.999], "Must be the actor's"]
  critic.grad_clip: [1.0, "Must be the actor's"]
  critic.model.lora_rank: [0, "Must be the actor's"]
  critic.optim.lr_scheduler_type: [constant, Must be constant]
  critic.optim.lr_warmup_steps: [-1, Must not turn warm-up on]
  critic.optim.lr_warmup_steps_ratio: [0.0, Must not turn warm-up on]
  critic.{shuffle,loss_scale_factor,model.{hf_config_path,custom_chat_template,external_lib,lora_adapter_path,lora.rank,override_config.*}}: [null, "Must be off, if there is a critic"]
  trainer.critic_warmup: [0, "`critic.warmup_steps`"]
  distillation.enabled: [false, "`teacher`"]
  distillation.teacher_models.teacher_model.model_path: [null, "`teacher.path`. There can be only this one teacher"]
  distillation.distillation_loss.loss_mode: [k3, "Must be `k1` or `kl`"]
  distillation.distillation_loss.use_policy_gradient: [false, "Must be `true`"]
  distillation.distillation_loss.use_task_rewards: [true, "`false` chooses the preset `distill`"]
  distillation.distillation_loss.distillation_loss_coef: [1.0, "`teacher.weight`, with task rewards"]
  distillation.distillation_loss.loss_max_clamp: [null, "`teacher.clip`"]
  distillation.distillation_loss.policy_loss_mode: [vanilla, "Must be `vanilla`"]
  distillation.distillation_loss.clip_ratio{,_low,_high}: [0.2, "The clip range without task rewards. With them, it must be the actor's"]
  reward.custom_reward_function.path: [null, "`reward.functions`"]
  reward.custom_reward_function.name: [compute_score, "`reward.functions`"]
  reward.custom_reward_function.reward_kwargs.*: [null, The reward function's keyword arguments]
  reward.reward_manager.name: [naive, "Accepts `naive`, `prime`, `dapo`, `gdpo`, `batch` or `ttrl`"]
  reward.reward_kwargs.overlong_buffer_cfg.enable: [false, "The reward `overlong`, with the `dapo` reward manager"]
  reward.reward_kwargs.overlong_buffer_cfg.len: [0, The buffer length of the overlong reward]
  reward.reward_kwargs.overlong_buffer_cfg.penalty_factor: [0.0, The factor of the overlong reward in the total reward]
  reward.reward_kwargs.max_resp_len: [null, "Must equal `max_response_length`"]
  reward.reward_kwargs.*: [null, "More keyword arguments for the reward function, with the `batch` reward manager"]
  reward.sandbox_fusion.url: [null, "`sandbox.url`"]
  reward.sandbox_fusion.memory_limit_mb: [1024, "`sandbox.max_memory_mb`, if there is a URL"]
  reward.reward_model.enable: [false, "The reward `reward_model`, on the CPU"]
  reward.reward_model.model_path: [null, The reward model's path]
  reward_model.model.trust_remote_code: [null, "The option `trust_remote_code` of `reward_model`"]
  reward.reward_kwargs.mode: [train, "Must be `train`, with the `ttrl` reward manager"]
  ttrl.enable: [false, "`ttrl`"]
  ttrl.n_votes_per_prompt: [null, "`ttrl.votes_per_prompt`"]
  ttrl.n_samples_per_prompt: [null, "`rollout.samples_per_prompt`"]
  async_training.trigger_parameter_sync_step: [4, "`train.prompts_per_step`, which is this value × `require_batches` × `ppo_mini_batch_size`"]
  async_training.require_batches: [1, "A factor of the step's size, as in the row above"]
  async_training.staleness_threshold: [0.1, "`rollout.max_staleness`, rounded up"]
  async_training.compute_prox_log_prob: [false, "In an async run, `true` means that `algorithm.importance` is not set to `bypass`"]
  rollout.n: [null, "The group size in a synchronous run. An async run does not use it"]
  rollout.total_rollout_steps: [100, "`train.steps`, after dividing by the prompts per step"]
  rollout.n_gpus_per_node: [8, "`rollout.workers`"]
  rollout.nnodes: [1, "`rollout.workers`"]
  trainer.total_epochs: [30, "`train.epochs`"]
  trainer.total_training_steps: [null, "`train.steps`"]
  trainer.n_gpus_per_node: [8, "`train.workers`"]
  trainer.nnodes: [1, "`train.workers`. More than one sets `cluster.address`"]
  trainer.device: [cuda, "`model.device`"]
  ray_kwargs.ray_init.address: [null, "`cluster.address`"]
  trainer.val_before_train: [true, "`eval.at_start`"]
  trainer.test_freq: [-1, "`eval.every`"]
  trainer.save_freq: [-1, "`checkpoint.every`"]
  trainer.max_actor_ckpt_to_keep: [null, "`checkpoint.keep`"]
  arr.actor.checkpoint.save_contents: [[model, optimizer, extra], "`hf_model` sets `checkpoint.save_model`. The other three parts are always saved"]
  trainer.default_local_dir: ["checkpoints/${trainer.project_name}/${trainer.experiment_name}", "`output`"]
  trainer.project_name: [verl_examples, "`log.project`, and part of the default folder"]
  trainer.experiment_name: [gsm8k, "`log.name`, and part of the default folder"]
  trainer.resume_mode: [auto, "`auto` resumes the run. `disable` starts again in a new folder"]
  trainer.logger: [[console, wandb], "`log.trackers`, if the script sets this key. Trackers that are not installed are left out"]

# canonical key: its names in other versions. If a pattern ends in .*, the rest of the key stays the same.
aliases:
  data.max_prompt_length: arr.rollout.prompt_length
  data.max_response_length: arr.rollout.response_length
  arr.model.override_config.*: arr.model.override_config.model_config.*
  arr.model.lora_adapter_path: arr.model.lora.adapter_path
  arr.actor.checkpoint.save_contents: arr.actor.checkpoint.contents
  arr.actor.grad_clip: arr.actor.optim.clip_grad
  arr.actor.optim.lr_scheduler_type: arr.actor.optim.{warmup_style,lr_decay_style}
  arr.actor.use_rollout_log_probs: async_training.use_rollout_log_probs
  critic.grad_clip: critic.optim.clip_grad
  critic.optim.lr_scheduler_type: critic.optim.{warmup_style,lr_decay_style}
  reward.custom_reward_function.*: custom_reward_function.*
  reward.reward_manager.name: "{reward_model.reward_manager,reward_manager.name}"
  reward.reward_kwargs.*: reward_model.reward_kwargs.*
  reward.reward_kwargs.overlong_buffer_cfg.*: "{reward_model.reward_kwargs.overlong_buffer_cfg,reward_model.overlong_buffer}.*"
  reward.sandbox_fusion.url: "{reward_model.,}sandbox_fusion.url"
  reward.sandbox_fusion.memory_limit_mb: "{reward_model.,}sandbox_fusion.memory_limit_mb"
  reward.reward_model.enable: reward_model.enable
  reward.reward_model.model_path: reward_model.model.path
  ttrl.n_votes_per_prompt: "{reward_model.reward_kwargs.n_votes_per_prompt,arr.rollout.n_vote}"
  ttrl.n_samples_per_prompt: reward_model.reward_kwargs.n_samples_per_prompt
  trainer.total_epochs: rollout.total_epochs
  trainer.test_freq: rollout.test_freq

# reason: {key: the accepted values, of which the first is verl's default}
unsupported:
  the optimizer is always torch's AdamW, with epsilon 1e-8 and a constant weight decay:
    "{arr.actor,critic}.optim.{optimizer,name}": [AdamW, adamw, adam, Adam]
    "{arr.actor,critic}.optim.optimizer_impl": [torch.optim]
    "{arr.actor,critic}.optim.{eps,override_optimizer_config.eps}": [1.0e-8]
    "{arr.actor,critic}.optim.override_optimizer_config.*": [null]
    "{arr.actor,critic}.optim.weight_decay_incr_style": [constant]
  the learning rate warms up from 0, and then is constant or has a cosine or linear decay:
    "{arr.actor,critic}.optim.zero_indexed_step": [true]
    "{arr.actor,critic}.optim.{lr_warmup_init,lr_min,lr_start,min_lr_factor}": [0.0]
    "{arr.actor,critic}.optim.lr_decay_ratio": [1.0]
    "{arr.actor,critic}.optim.decay_type": [linear]
  training completions are sampled with temperature, top_p and top_k only:
    arr.rollout.do_sample: [true]
    arr.rollout.use_fire_sampling: [false]
    arr.rollout.repetition_penalty: [1.0]
    arr.rollout.engine_kwargs.vllm.{hf_overrides.*,override_generation_config.*,logits_processors}: [null]
  an end-of-text token always ends a completion:
    arr.rollout.ignore_eos: [false]
  slow requests are never aborted to finish a step sooner:
    arr.rollout.over_sample_rate: [0]
  rollouts are always generated, and never loaded from a cache:
    "{skip.{rollout,rollout_tq,async_rollout}.enable,arr.rollout.skip.enable,arr.rollout.skip_rollout}": [false]
  verl's tools and agent loops need verl's own classes. In rollgrove, give plain functions to `episode.tools`:
    arr.rollout.multi_turn.enable: [false]
    "{arr.rollout.multi_turn,data}.{tool_config_path,function_tool_path}": [null]
    arr.rollout.multi_turn.{interaction_config_path,completion_callback}: [null]
    arr.rollout.agent.default_agent_loop: [single_turn_agent]
    arr.rollout.agent.{agent_loop_config_path,agent_loop_manager_class,custom_async_server.path}: [null]
  it loads code that is written for verl's own classes:
    data.{custom_cls.path,sampler.class_path,datagen.path}: [null]
    "{arr.model,reward_model.model}.external_lib": [null]
    "{reward.reward_manager,reward_manager}.source": [register]
    "{reward.reward_manager,reward_manager}.module.path": [null]
    reward_model.reward_loop_source: [null, register]
    reward_model.reward_loop_module_path: [null]
    trainer.{checkpoint_callback_class,v1.sampler.custom_sampler.path}: [null]
  no setting limits the number of dataset rows, so write a shorter file:
    data.{train,val}_max_samples: [-1]
  the chat template is the tokenizer's, so save it there:
    arr.model.custom_chat_template: [null]
  only plain LoRA is trained:
    arr.model.lora.type: [lora]
    arr.model.lora.target_modules: [[linear_qkv, linear_proj, linear_fc1, linear_fc2]]
    arr.model.lora.exclude_modules: [[]]
    arr.model.lora.lora_A_init_method: [xavier, kaiming]
    arr.model.lora.lora_B_init_method: [zero]
    arr.model.lora.freeze_language_model: [true]
  rollout correction can only cap or mask importance weights, reject sequences, or use bypass mode with PPO's clipped loss:
    algorithm.rollout_correction.rollout_token_veto_threshold: [null]
    algorithm.rollout_correction.{rollout_is_batch_normalize,use_policy_gradient}: [false]
    algorithm.rollout_correction.loss_type: [ppo_clip]
  there is no veto, and verl's default threshold is accepted but has no effect:
    algorithm.rollout_is_veto_threshold: [1.0e-4]
  PF-PPO's resampling by reward is not implemented:
    algorithm.use_pf_ppo: [false]
  rollgrove has no such feature:
    arr.actor.{,fsdp_config.,megatron.,veomni.,torchtitan.}qat.enable: [false]
    arr.rollout.{quantization,quantization_config_file,engine_kwargs.{vllm,sglang}.quantization}: [null]
    arr.actor.megatron.override_transformer_config.{moe_aux_loss_coeff,moe_z_loss_coeff,hidden_dropout,attention_dropout}: [null, 0]
    arr.model.mtp.enable_train: [false]
    arr.ref.{,megatron.,veomni.}router_replay.mode: [disabled]
    arr.model.override_config.moe_config.freeze_moe_router: [false]
    arr.actor.load_weight: [true]
    trainer.default_hdfs_dir: [null]
  use the fully-async entry module for asynchronous training:
    trainer.v1.trainer_mode: [sync]
  use --print-config, and give that config to rollgrove eval:
    trainer.val_only: [false]

placement:
  - "{arr.actor,arr.ref,critic,reward_model}.{megatron,veomni,torchtitan}.*"
  - "{arr.actor.fsdp_config,arr.ref.fsdp_config,critic.fsdp,critic.model.fsdp_config,reward_model.model.fsdp_config}.{param_offload,optimizer_offload,grad_offload,offload_policy,reshard_after_forward,fsdp_size,forward_prefetch,model_dtype,dtype,use_orig_params,seed,full_determinism,ulysses_sequence_parallel_size,entropy_from_logits_with_chunking,entropy_from_logits_chunk_size,entropy_checkpointing,use_torch_compile,use_no_sync_for_gradient_accumulation,pad_to_length,pad_to_length_bucket,forward_only,strategy,wrap_policy.*,mixed_precision.*,turbo_config.*,qat.*}"
  - "{arr.actor,arr.ref,critic}.{strategy,ulysses_sequence_parallel_size,use_torch_compile,entropy_from_logits_with_chunking,entropy_from_logits_chunk_size,entropy_checkpointing,pad_to_length}"
  - "{arr.actor,critic}.{ppo_micro_batch_size,ppo_micro_batch_size_per_gpu,use_dynamic_bsz,ppo_max_token_len_per_gpu,ppo_infer_max_token_len_per_gpu,ppo_infer_micro_batch_size_per_gpu}"
  - arr.actor.{use_prefix_grouper,use_fused_kernels,use_remove_padding,sum_pi_squared_checkpointing}
  - "{arr.actor,critic}.optim.{use_precision_aware_optimizer,main_grads_dtype,exp_avg_dtype,exp_avg_sq_dtype,use_layer_wise_distributed_optimizer}"
  - "{arr.actor,critic}.optim.override_optimizer_config.{optimizer_offload_fraction,optimizer_cpu_offload,overlap_cpu_optimizer_d2h_h2d,use_precision_aware_optimizer,foreach,fused}"
  - critic.{forward_micro_batch_size,forward_micro_batch_size_per_gpu,forward_max_token_len_per_gpu}
  - arr.{ref,rollout}.log_prob_{micro_batch_size,micro_batch_size_per_gpu,use_dynamic_bsz,max_token_len_per_gpu}
  - "{arr,critic}.model.{use_shm,enable_gradient_checkpointing,enable_activation_offload,use_remove_padding,use_liger,use_fused_kernels,fused_kernel_options.*,tiled_mlp.*,gradient_checkpointing_kwargs.*,mtp.*}"
  - "{arr,critic}.model.override_config.{,_}attn_implementation"
  - arr.model.lora.{merge,dtype,a2a_experimental}
  - arr.rollout.{mode,nnodes,n_gpus_per_node,dtype,gpu_memory_utilization,standalone_gpu_memory_utilization,enforce_eager,cudagraph_capture_sizes,free_cache_engine,data_parallel_size,expert_parallel_size,pipeline_model_parallel_size,max_num_batched_tokens,max_num_seqs,enable_chunked_prefill,enable_prefix_caching,scheduling_policy,load_format,layered_summon,multi_stage_wake_up,full_determinism,skip_tokenizer_init,router_config_path,update_weights_bucket_megabytes,enable_sleep_mode,agent.num_workers}
  - arr.rollout.{engine_kwargs,checkpoint_engine,disaggregation,layer_name_map,server,mtp,qat}.*
  - "{arr.hybrid_engine,{arr,critic,reward_model}.nccl_timeout,{,arr.actor.}model_engine}"
  - data.{use_shm,val_batch_size,dataloader_num_workers,filter_overlong_prompts_workers}
  - "{reward.,reward_model.,}sandbox_fusion.max_concurrent"
  - reward.{num_workers,reward_model.{enable_resource_pool,n_gpus_per_node,nnodes,rollout.*}}
  - reward_model.{num_workers,enable_resource_pool,n_gpus_per_node,nnodes,rollout.*,strategy,micro_batch_size,micro_batch_size_per_gpu,use_dynamic_bsz,forward_max_token_len_per_gpu,launch_reward_fn_async,ulysses_sequence_parallel_size,use_reward_loop,model.{use_shm,use_remove_padding,use_fused_kernels}}
  - distillation.{n_gpus_per_node,nnodes,teacher_models.teacher_model.{num_replicas,inference.*}}
  - algorithm.filter_groups.max_inflight_gen_batches
  - async_training.{partial_rollout,use_trainer_do_validate,concurrent_samples_per_replica,use_dynamic_resource_scheduling,dynamic_schedule_{policy,deactivate_ratio,enable_rebalance},checkpoint_engine.*}
  - trainer.{balance_batch,use_v1,use_legacy_worker_impl,ray_wait_register_center_timeout,esi_redundant_time}
  - "{ray_kwargs,ray_init,transfer_queue}.*"

# reason: keys
ignored:
  dropout is always off, so that the trained policy is the one that sampled:
    - arr.model.lora.dropout
  rollgrove has its own logs and checkpoints:
    - trainer.{log_val_generations,rollout_data_dir,validation_data_dir,del_local_ckpt_after_load,max_critic_ckpt_to_keep,remove_previous_ckpt_in_save}
    - "{arr.actor,critic}.{checkpoint.*,optim.use_checkpoint_opt_param_scheduler}"
    - arr.actor.{calculate_entropy,calculate_sum_pi_squared}
    - arr.rollout.{disable_log_stats,calculate_log_probs,logprobs_mode,moe_load_balance_metrics_interval,trace.*,prometheus.*}
    - "{arr,arr.actor,arr.ref,arr.rollout,critic,reward_model}.{profiler,profile}.*"
    - "{global_profiler.*,hydra.*,trainer.{profile_steps,npu_profile.*,controller_nsight_options.*,worker_nsight_options.*}}"
    - reward.reward_kwargs.overlong_buffer_cfg.log
  verl derives them from other keys, or they only affect its internal data structures:
    - "{arr.actor,arr.ref,critic}.{rollout_n,data_loader_seed,optim.total_training_steps}"
    - data.{return_raw_input_ids,return_raw_chat,return_full_prompt,validation_shuffle}
    - "{arr.ref.{optim.*,load_weight},reward_model.load_weight,critic.kl_ctrl.*,arr.rollout.do_vote}"
    - reward_model.{max_length,model.{input_tokenizer,override_config.*}}
  prompts have text and images, and a row with video or audio is refused:
    - data.{video_key,audio_key}
  the model's processor sizes the images, and a prompt may have any number of them:
    - "{data.{image_patch_size,return_multi_modal_inputs},arr.rollout.limit_images}"
  verl reads it only with resume_mode=resume_path, and a run here resumes from its own folder:
    - trainer.resume_from_path
  verl reads tau_pos and tau_neg from the actor's section, and not from policy_loss:
    - arr.actor.policy_loss.{tau_pos,tau_neg}
  they belong to a feature that is off:
    - arr.actor.{qat.*,policy_loss.{clip_cov_ratio,clip_cov_lb,clip_cov_ub,kl_cov_ratio,ppo_kl_coef,dro_beta}}
    - "{arr.actor,critic}.optim.{lr_wsd_decay_style,lr_wsd_decay_steps,muon_{momentum,nesterov,split_qkv,scale_mode,coefficient_type,num_ns_steps,tp_mode,fp32_matmul_prec,extra_scale_factor,scalar_optimizer,match_adamw_update_rms}}"
    - arr.rollout.multi_turn.{max_assistant_turns,max_user_turns,max_parallel_calls,max_tool_response_length,tool_response_truncate_side,use_inference_chat_template,tokenization_sanity_check_mode,format,num_repeat_rollouts}
    - "{arr.rollout.{agent.custom_async_server.name,skip.*,skip_dump_dir},arr.{actor,ref}.router_replay.*,arr.model.lora.dropout_position}"
    - algorithm.pf_ppo.*
    - distillation.{teacher_key,teacher_models.teacher_model.key,distillation_loss.{topk,log_prob_min_clamp,use_chunked_topk,chunked_topk_chunk_size}}
    - critic.{load_weight,optim.{min_lr,min_lr_ratio,num_cycles,lr_decay_steps},model.{trust_remote_code,lora_alpha,target_modules,exclude_modules,lora.*}}
    - data.{custom_cls.name,sampler.class_name,datagen.name}
    - "{{reward.reward_manager,reward_manager}.module.name,reward_model.reward_loop_class_name}"
    - "{distillation,skip,trainer.v1}.*"
