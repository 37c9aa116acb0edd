# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: '1'
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 2
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: 50
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: false
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: flowrl-curriculum-lag
  enable_autolog_hparams: false
  model_registry: null
model:
  name: base
  rewards:
  - length
  answer_marker: boxed
  revision: null
  verifier_timeout: 5.0
  reward_timeout: 1200.0
  group_size: 4
  max_new_tokens: 16
  context_length: null
  temperature: 1.0
  chat_template: true
  chat_template_kwargs: null
  stop_tokens: null
  stop_strings: null
  tools: null
  environment: null
  max_turns: 8
  tool_timeout: 30.0
  max_result_tokens: null
  concurrent_tools: true
  tool_format: auto
  sampler:
    class_path: "builtin"
    init_args:
      batch_size: 128
  max_logprob_gap: null
  resample_attempts: 1
  rollout_lag: 1
  validation:
    samples: 1
    temperature: null
    top_p: 1.0
    top_k: null
    max_new_tokens: null
  objective:
    class_path: "flowrl"
    init_args:
      beta: 15.0
      cap: 10.0
      layers: 3
  loss:
    clip_low: 0.2
    clip_high: 0.2
    dual_clip: null
    ratio: token
    aggregation: token_mean
    kl_weight: 0.0
    kl_estimator: k3_corrected
    entropy_weight: 0.0
    importance_cap: 2.0
    mask_truncated: false
  minibatches_per_rollout: 1
  passes_per_rollout: 1
  learning_rate: 0.01
  warmup_steps: 0
  schedule: constant
  optimizer: adamw
  optimizer_options:
    eps: 0.001
  weight_decay: 0.0
  max_grad_norm: 1.0
  micro_batch_tokens: 2048
  activation_checkpointing: false
  fast_path: true
  compile: false
  float32_head: false
  lora: null
  quantization: null
  freeze_vision: false
  processor_options: null
  trust_remote_code: false
data:
  train: train.jsonl
  val: null
  prompts_per_step: 2
  prompt_column: null
  answer_column: null
  image_column: null
  system_prompt: ''
  prompt_template: ''
  val_limit: null
  max_prompt_tokens: null
  overlong: refuse
  shuffle: true
  choices_column: null
  answer_form: null
  unanswered: refuse
  curriculum:
    class_path: "posterior"
    init_args:
      power: 1.0
      uniform_share: 0.1
      optimism: 1.0
ckpt_path: null
advantage:
  class_path: "grpo"
  init_args:
    epsilon: 1.0e-06
checkpoints:
  every_n_steps: 50
  keep: 2
samples:
  groups: 1
evaluation:
  good_quality: 0.9
final_model:
  dtype: float32
  merge: true
  monitor: null
  mode: max
  push_to_hub: null
  public: false
