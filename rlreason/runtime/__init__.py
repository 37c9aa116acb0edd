"""What Lightning and several ranks need: the loop, the strategy, checkpoints and collectives."""
