# Qwen2.5-7B-Instruct on GSM8K with BNPO and QLoRA, for one 24 GB GPU.
advantage: bnpo
model:
  name: Qwen/Qwen2.5-7B-Instruct
  rewards: [correct, {function: format, weight: 0.1}]
  lora: {rank: 16}
  quantization: nf4
  optimizer: adamw_8bit
  learning_rate: 1e-5
  warmup_steps: 10
  group_size: 8
  max_new_tokens: 1024
  float32_head: true
  sampler: auto
data:
  train: {path: openai/gsm8k, subset: main}
  val: {path: openai/gsm8k, subset: main}
  val_limit: 256
  system_prompt: Work step by step, and put your final answer in \boxed{}.
  prompts_per_step: 8
  max_prompt_tokens: 512
trainer:
  precision: bf16-mixed
  max_steps: 500
  default_root_dir: runs/qlora_7b_24gb
final_model:
  merge: false  # merging takes about 35 GB of host memory; `rlreason export` can do it elsewhere
