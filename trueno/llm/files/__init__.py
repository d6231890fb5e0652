"""Reading models: GGUF files, safetensors folders and the hub."""
