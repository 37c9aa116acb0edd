# Overlay: Dr. GRPO (arXiv 2503.20783), which divides by neither a group's spread nor a completion's length.
advantage: reinforce
model:
  loss:
    aggregation: constant
