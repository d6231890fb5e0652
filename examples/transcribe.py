"""Speech to text with an ONNX export of Whisper. The decoder's cache never leaves the device.

It needs the `onnx` extra, and `transformers` for Whisper's spectrogram and vocabulary:

    python examples/transcribe.py speech.wav
"""

import sys
import wave
from collections.abc import Iterator
from itertools import islice, takewhile

import numpy as np
from transformers import WhisperProcessor

import trueno

EXPORT = "Xenova/whisper-tiny/onnx"
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
RATE, MOST_SECONDS, MOST_TOKENS = 16_000, 30, 440
HEADS, HEAD_DIM = 6, 64


def read_wave(path: str) -> np.ndarray:
    """As one channel of floats, at Whisper's rate."""
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            sys.exit(f"{path} does not have samples of 16 bits")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        samples = frames.reshape(-1, file.getnchannels()).mean(1) / 2**15
        times = np.arange(len(samples)) / file.getframerate()
    return np.interp(np.arange(0, times[-1], 1 / RATE), times, samples)


def decode(decoder: trueno.onnx.Network, audio: object, prompt: list[int]) -> Iterator[int]:
    """The likeliest token, again and again. `audio` is what the encoder has made of the sound."""
    presents = [x.name for x in decoder.outputs if x.name.startswith("present")]
    pasts = {name: name.replace("present", "past_key_values") for name in presents}
    cache = dict.fromkeys(pasts.values(), np.zeros((1, HEADS, 0, HEAD_DIM), np.float32))
    ids, is_first = prompt, True
    while True:
        step = {"input_ids": [ids], "encoder_hidden_states": audio}
        step["use_cache_branch"] = [not is_first]
        outputs = decoder.run_sync({**step, **cache}, on_device=presents)
        for present, past in pasts.items():
            # The keys and values of the audio are computed once, in the first step.
            if is_first or ".decoder." in present:
                cache[past] = outputs[present]
        ids, is_first = [int(outputs["logits"][0, -1].argmax())], False
        yield ids[0]


def main(path: str) -> None:
    processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
    encoder = trueno.onnx.load(f"{EXPORT}/encoder_model.onnx")
    decoder = trueno.onnx.load(f"{EXPORT}/decoder_model_merged.onnx")
    prompt = processor.tokenizer.convert_tokens_to_ids(PROMPT)

    samples, window = read_wave(path), RATE * MOST_SECONDS
    for start in range(0, len(samples), window):
        heard = processor(samples[start : start + window], sampling_rate=RATE, return_tensors="np")
        inputs = {"input_features": heard.input_features}
        audio = encoder.run_sync(inputs, on_device=True)["last_hidden_state"]
        tokens = islice(decode(decoder, audio, prompt), MOST_TOKENS)
        words = takewhile(lambda token: token != processor.tokenizer.eos_token_id, tokens)
        print(processor.decode(list(words), skip_special_tokens=True).strip())


if __name__ == "__main__":
    main(sys.argv[1])
