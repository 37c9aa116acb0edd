# Overlay: the policy, the reference and the optimiser sharded over all GPUs.
trainer:
  strategy: fsdp
  devices: auto
