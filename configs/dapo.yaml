# Overlay: DAPO (arXiv 2503.14476), with a higher upper clip, dynamic sampling and a soft overlong penalty.
advantage: grpo
model:
  resample_attempts: 9
  rewards:
    - {function: correct, weight: 2}  # DAPO's -1 and 1, up to a constant
    - {function: length, options: {start: 0.8}}  # falls from 1 to 0 over the last fifth of max_new_tokens
  loss:
    aggregation: token_mean
    clip_high: 0.28
