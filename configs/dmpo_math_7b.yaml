# The DMPO authors' maths run: Qwen2.5-Math-7B on 46k problems of OpenR1-Math, for eight 80 GB GPUs.
advantage:
  class_path: dmpo
  init_args: {target: advantages, skip_tied_groups: true}
model:
  name: Elliott/Qwen2.5-Math-7B-16k-think  # Qwen's has only 4,096 positions; this one has rope_theta 40,000 for more
  rewards: [correct]
  group_size: 8
  max_new_tokens: 8192
  minibatches_per_rollout: 4
  learning_rate: 1e-6
  float32_head: true
  sampler: auto
  loss: {clip_high: 0.28, aggregation: token_mean}
  validation: {temperature: 0.6}
data:
  train: Elliott/Openr1-Math-46k-8192
  val: HuggingFaceH4/MATH-500
  system_prompt: >-
    Work step by step between <think> and </think>. Then give the solution, with your final answer in \boxed{}.
  prompts_per_step: 128
  max_prompt_tokens: 2048
  overlong: drop
trainer:
  strategy: fsdp
  devices: auto
  precision: bf16-mixed
  max_steps: 300
  default_root_dir: runs/dmpo_math_7b
