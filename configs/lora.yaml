# Overlay: train rank-16 adapters on a frozen model.
model:
  lora:
    rank: 16
  learning_rate: 1e-5  # adapters need a rate about ten times that of full weights
