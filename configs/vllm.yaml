# Overlay: sample with a vLLM engine on each training GPU, which sleeps during updates.
model:
  sampler: vllm
