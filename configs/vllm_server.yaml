# Overlay: sample with a vLLM server elsewhere. Add --model.sampler.url, and for LoRA --model.sampler.shared_folder.
model:
  sampler: vllm_server
