# SmolVLM-256M-Instruct takes a few DMPO steps on drawn graphs: a check of the vision path, on a CPU.
seed_everything: 1
advantage: dmpo
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor_options: {do_image_splitting: false}  # one 512-pixel tile, not seventeen
  freeze_vision: true
  rewards: [quality, {function: format, weight: 0.1}]
  group_size: 24
  max_new_tokens: 12
  learning_rate: 1e-5
data:
  train: {task: maximum-set, level: tiny, vision: true}
  val: {task: maximum-set, level: tiny, vision: true, size: 4}
  prompt_template: "{prompt}\nBegin your reply with \"Answer:\"."
  prompts_per_step: 2
trainer:
  accelerator: cpu
  max_steps: 6
  default_root_dir: runs/np_vision_tiny
