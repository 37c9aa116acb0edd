# Qwen2.5-7B-Instruct on the ten NP-hard text tasks with DMPO, for eight 80 GB GPUs.
advantage: dmpo
model:
  name: Qwen/Qwen2.5-7B-Instruct
  rewards: [quality, {function: format, weight: 0.1}]
  group_size: 8
  max_new_tokens: 4096
  learning_rate: 1e-6
  warmup_steps: 10
  sampler: auto
  float32_head: true
  loss: {clip_high: 0.28}
  validation: {samples: 4, temperature: 0.6}
data:
  train: &tasks
    - {task: TSP, level: easy}
    - {task: hamiltonian-cycle, level: easy}
    - {task: GCP-D, level: easy}
    - {task: maximum_clique_problem, level: easy}
    - {task: maximum-set, level: easy}
    - {task: minimum-cut, level: easy}
    - {task: set-cover, level: easy}
    - {task: subset-sum, level: easy}
    - {task: knapsack, level: easy}
    - {task: meeting-schedule, level: easy}
  val: *tasks  # held-out instances of the same tasks
  prompts_per_step: 64
trainer:
  strategy: fsdp
  devices: auto
  precision: bf16-mixed
  max_steps: 300
  default_root_dir: runs/np_text
