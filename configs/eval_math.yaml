# For `rlreason validate`: the BNPO paper's four maths sets, at its test temperature.
model:
  rewards: [correct]
  sampler: auto
  float32_head: true
  validation: {samples: 16, temperature: 0.6, max_new_tokens: 3072}
data:
  val:
    math500: HuggingFaceH4/MATH-500
    amc23: math-ai/amc23
    aime24: {path: HuggingFaceH4/aime_2024, split: train}
    aime25: math-ai/aime25
  system_prompt: Work step by step, and put your final answer in \boxed{}.
trainer:
  precision: bf16-mixed
  default_root_dir: runs/eval_math
