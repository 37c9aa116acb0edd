"""Chat templates, what ends a completion, and how tools are described and called."""
