"""What the manual makes public."""

PUBLIC = ["rlreason", "callbacks", "data", "functional", "metrics", "problem", "report", "rewards", "sampling", "tasks"]
PUBLIC += ["objectives", "sandbox"]
# Samplers are handed these two and never make one, so only the members that the manual names are promised.
HANDED = {
    "Policy": ["compute_dtype", "device", "inference", "model", "source", "stop_ids", "tokenizer", "trained_weights"],
    "ModelSource": ["has_adapter", "lora", "name", "quantization", "revision", "sees_images", "trust_remote_code"],
}
