"""Deciding whether an answer equals the gold answer."""
