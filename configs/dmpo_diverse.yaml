# Overlay: DMPO by KL on whole completions' probabilities, which keeps many good solutions where the paper's term keeps one.
advantage:
  class_path: dmpo
  init_args: {divergence: kl, logprobs: sum, weight: 1.0}  # more weight gives more variety and a lower mean reward
model:
  loss:
    aggregation: sequence_sum  # so that both terms grow alike with a completion's length
