"""From a rollout to an update: batching, the losses and the optimiser."""
