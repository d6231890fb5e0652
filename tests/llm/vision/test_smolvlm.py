"""A real model that takes pictures."""

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import trueno
from tests.llm.towers import asking, data_url, written
from tests.serve.support import serving
from tests.support import CACHE, targets

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What word is written in the picture?"


@pytest.fixture(autouse=True)
def lasting_cache(monkeypatch):
    monkeypatch.setenv("TRUENO_CACHE", str(CACHE / "trueno"))


@pytest.mark.slow
def test_it_reads_a_word_through_the_openai_client(tmp_path):
    content = [{"type": "image_url", "image_url": {"url": data_url(written("THUNDER"))}}]
    content.append({"type": "text", "text": QUESTION})
    with serving(tmp_path, NAME, "--quantize", "q8_0", "--image-tokens", 64) as server:
        reply = server.client().chat.completions.create(
            model=NAME,
            messages=[{"role": "user", "content": content}],
            temperature=0,
            max_tokens=20,
        )
    assert "thunder" in reply.choices[0].message.content.lower()


@pytest.mark.slow
def test_it_gives_the_tokens_and_the_answer_of_transformers():
    folder = snapshot_download(NAME, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    processor = transformers.Idefics3Processor(images, tokenizer, 64)
    image = written("THUNDER").crop((0, 60, 480, 180))
    chat = [asking(image, QUESTION)]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    inputs = processor(text=[text], images=[[image]], return_tensors="pt")
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    ids = inputs["input_ids"][0].tolist()
    expected = theirs.generate(**inputs, max_new_tokens=12, do_sample=False)[0, len(ids) :]
    with trueno.llm.load(NAME, targets.shared_device("native")) as model:
        assert model.tokenizer.encode_prompt(chat) == ids
        reply = model.generate_sync(chat, max_tokens=12)
    assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert "thunder" in reply.text.lower()
