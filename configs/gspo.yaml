# Overlay: GSPO (arXiv 2507.18071), which clips one ratio for each completion.
advantage: grpo
model:
  minibatches_per_rollout: 4  # with one update per rollout the ratio is always 1
  loss:
    ratio: sequence
    aggregation: sequence_mean
    clip_low: 3e-4
    clip_high: 4e-4
