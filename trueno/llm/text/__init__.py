"""Text in and out: tokenizers, chat templates and stop strings."""
