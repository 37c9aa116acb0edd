"""The model: loading it, turning prompts into its tokens, its log-probabilities, and writing it back out."""
