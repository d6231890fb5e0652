"""Converts other checkpoints to GGUF, so that there is one loader."""
