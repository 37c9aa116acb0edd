# Overlay: a whole copy of the model on each GPU.
trainer:
  strategy: ddp
  devices: auto
