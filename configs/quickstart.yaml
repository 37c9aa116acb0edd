# SmolLM2-135M-Instruct learns two-digit addition with BNPO, in minutes on a CPU.
seed_everything: 1
advantage: bnpo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  rewards: [correct]
  answer_marker: last_number  # lenient, as a model this small starts with no answer format
  group_size: 8
  max_new_tokens: 14
  learning_rate: 1e-5
  warmup_steps: 3
  schedule: linear
data:
  train: arithmetic
  val: arithmetic
  prompts_per_step: 8
trainer:
  accelerator: cpu
  max_steps: 20
  val_check_interval: 10
  default_root_dir: runs/quickstart
