"""Runs llama.cpp's converters many times for one import of PyTorch.

Its argument is the root of llama.cpp's source. Each line of input is a command as a JSON list, and
each line of output has that command's status and log.
"""

import json
import os
import runpy
import sys
import tempfile
import traceback


def prepare(root):
    sys.path[:0] = [root, os.path.join(root, "gguf-py")]
    import torch
    import transformers
    from conversion.base import TextModel

    # Both packages import their slowest parts on first use, which each child would pay for again.
    transformers.AutoTokenizer, transformers.AutoConfig, transformers.Qwen2Tokenizer  # noqa: B018
    torch.cat([torch.empty(1, device="meta") + 1])

    recognize = TextModel.get_vocab_base_pre

    def recognize_any(model, tokenizer):
        try:
            return recognize(model, tokenizer)
        except NotImplementedError:
            return "qwen2"

    TextModel.get_vocab_base_pre = recognize_any


def run_script(command):
    """The exit status."""
    sys.argv = command
    try:
        runpy.run_path(command[0], run_name="__main__")
    except SystemExit as stop:
        return int(bool(stop.code))
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def run_in_child(command):
    """The converter keeps its flags in its classes, so each run gets a fresh copy of them."""
    with tempfile.TemporaryFile() as log:
        if (child := os.fork()) == 0:
            os.dup2(log.fileno(), sys.stdout.fileno())
            os.dup2(log.fileno(), sys.stderr.fileno())
            os._exit(run_script(command))
        _, status = os.waitpid(child, 0)
        log.seek(0)
        return {"status": status, "log": log.read().decode(errors="replace")}


if __name__ == "__main__":
    prepare(sys.argv[1])
    for line in sys.stdin:
        print(json.dumps(run_in_child(json.loads(line))), flush=True)
