# Overlay: train rank-16 adapters on a model frozen in 4-bit NF4.
model:
  lora:
    rank: 16
  quantization: nf4
  learning_rate: 1e-5  # adapters need a rate about ten times that of full weights
