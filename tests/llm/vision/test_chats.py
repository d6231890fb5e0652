"""Pictures in a model's requests: in any message, computed once, and beside other requests."""

import asyncio
import shutil

import numpy as np
import pytest

import trueno
from tests.llm.families import exact, rewritten
from tests.llm.towers import TWO_PICTURES, asking, encoded, picture
from tests.support import llama_cpp_source, targets
from trueno.core.errors import InvalidValueError, OutOfMemoryError, UnsupportedError
from trueno.llm.engine import towers
from trueno.llm.files.companions import projector_name, projectors
from trueno.llm.model import engine_of
from trueno.llm.sources import resolve_model
from trueno.llm.synthetic import write_random_model
from trueno.llm.text.chat import ChatTemplate

OPTIONS = {"max_tokens": 6, "ignore_eos": True, "logprobs": 0}
#: A recurrent state with axes, spans within windows, spans past them, and text between rows.
KINDS = ["qwen3_5", "gemma4", "gemma4_unified", "mistral3"]
CAT, DOG = picture(90, 150), picture(90, 150, seed=1)


@pytest.fixture
def load(checkpoint):
    return lambda family, **more: exact(checkpoint(family).converted(), "native", 1024, **more)


def assert_same(found, expected):
    assert found.tokens == expected.tokens
    logprobs = [[each.logprob for each in reply.logprobs] for reply in (found, expected)]
    np.testing.assert_allclose(*logprobs, atol=2e-3)


def test_a_reply_and_a_score_are_those_of_transformers(checkpoint, load):
    """After a picture, Qwen's tokens turn by less than their positions."""
    saved = checkpoint("qwen3_vl")
    inputs = saved.inputs(TWO_PICTURES)
    expected = saved.model.generate(**inputs, max_new_tokens=6, min_new_tokens=6, do_sample=False)
    with load("qwen3_vl") as model:
        for speculate in (None, "lookup"):
            reply = model.generate_sync(TWO_PICTURES, speculate=speculate, **OPTIONS)
            assert reply.tokens == expected[0, -6:].tolist()
        (score,) = model.score_sync(TWO_PICTURES, [reply.tokens])
    assert score == pytest.approx(sum(each.logprob for each in reply.logprobs), abs=2e-3)


@pytest.mark.parametrize("family", KINDS)
def test_a_picture_is_computed_once_and_never_taken_for_another(load, family):
    first = [asking("Look at this one here", CAT, "and say what it shows, in a word or two")]
    later = [*first, {"role": "assistant", "content": "A cat."}, asking("Why?")]
    again = [asking("Look at this one here", CAT, "Count.")]
    other = [asking("Look at this one here", DOG, "and say what it shows, in a word or two")]
    with load(family) as model:
        replies = [model.generate_sync(first, **OPTIONS), model.generate_sync(later, **OPTIONS)]
        assert model.stats.shared_tokens >= replies[0].prompt_tokens - 48 > 0
        replies.append(model.generate_sync(again, **OPTIONS))
        assert model.stats.pictures == 1
        replies.append(model.generate_sync(other, **OPTIONS))
        assert model.stats.pictures == 2 and replies[3].logprobs != replies[0].logprobs
    for chat, reply in zip([later, again, other], replies[1:], strict=True):
        with load(family) as cold:
            assert_same(reply, cold.generate_sync(chat, **OPTIONS))


def test_pages_spare_the_tower_when_the_rows_are_gone(load, monkeypatch):
    monkeypatch.setattr(towers, "_KEPT_BYTES", 0)
    chat = [asking(CAT, DOG, "Say what they show, in a word or two, or more if you must")]
    with load("mistral3") as model:
        for _ in range(2):
            model.generate_sync(chat, **OPTIONS)
        assert model.stats.pictures == 2


@pytest.mark.parametrize("family", KINDS)
async def test_requests_that_crowd_each_other_out_get_what_they_would_alone(load, family):
    chats = [[asking("So " * n, picture(40 + 9 * n, 99), "?", CAT)] for n in range(5)]
    chats += [chats[0], [asking("No picture")]]
    options = OPTIONS | {"max_tokens": 40}
    with load(family) as model:
        alone = [await model.generate(chat, **options) for chat in chats]
    room = 2 * max(reply.prompt_tokens for reply in alone) + 48
    with load(family, cache_tokens=room) as model:
        together = await asyncio.gather(*(model.generate(chat, **options) for chat in chats))
        assert model.stats.free_pages == model.stats.pages
    for found, expected in zip(together, alone, strict=True):
        assert_same(found, expected)


def test_others_decode_between_the_layers_of_a_tower_which_loads_with_its_first_picture(load):
    with load("idefics3") as model:
        tower, steps = engine_of(model).runner.tower, []
        advance = tower.advance

        def noting(wanted):
            steps.extend([model.stats.decode_steps] * bool(wanted))
            advance(wanted)

        tower.advance = noting
        stream = model.stream_sync("Hello", max_tokens=1000, ignore_eos=True)
        next(stream)
        assert not tower._weights
        model.generate_sync([asking(picture(128, 128))], max_tokens=1)
        stream.close()
    # Five tiles of two layers each.
    assert len(steps) >= 10 and steps == sorted(set(steps))


def test_a_tower_that_fails_fails_only_its_request(load, monkeypatch):
    with load("qwen3_5") as model:
        with monkeypatch.context() as patch:
            patch.setattr(towers.TowerRunner, "_plan_of", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                model.generate_sync([asking(CAT)], **OPTIONS)
        assert model.generate_sync([asking(CAT)], **OPTIONS).tokens
        assert model.stats.free_pages == model.stats.pages


def test_a_tower_goes_to_the_next_device_if_the_first_is_full(checkpoint, load, monkeypatch):
    def load_weights(tower):
        if tower._device is first:
            raise OutOfMemoryError("it is full")
        return original(tower)

    original = towers.TowerRunner._load
    with load("qwen3_vl") as model:
        expected = model.generate_sync([asking(CAT)], **OPTIONS)
    with (
        trueno.open_device("cpu", activations="f32") as first,
        trueno.open_device("cpu", activations="f32") as second,
    ):
        path = checkpoint("qwen3_vl").converted()
        with (
            trueno.llm.load(path, [first, second], kv_dtype="f32") as model,
            trueno.llm.load(path, first) as alone,
        ):
            monkeypatch.setattr(towers.TowerRunner, "_load", load_weights)
            assert_same(model.generate_sync([asking(CAT)], **OPTIONS), expected)
            with pytest.raises(OutOfMemoryError, match="it is full; load the model with fewer"):
                alone.generate_sync([asking(CAT)], **OPTIONS)


def result_with(image, number):
    content = asking(f"Shot {number}", image)["content"]
    return {"role": "tool", "tool_call_id": f"call0000{number}", "content": content}


@pytest.mark.parametrize(
    ("family", "template"),
    [
        ("qwen3_5", "Qwen3.5-4B"),
        ("qwen3_5", "Qwen-Qwen2.5-7B-Instruct"),
        ("gemma4", "google-gemma-4-31B-it"),
        ("gemma3", "google-gemma-2-2b-it"),
        ("mistral3", "mistralai-Ministral-3-14B-Reasoning-2512"),
        ("idefics3", "meta-llama-Llama-3.1-8B-Instruct"),
    ],
)
def test_real_templates_show_the_pictures_of_users_and_tools_in_their_places(
    load, family, template
):
    call = {"type": "function", "function": {"name": "shoot", "arguments": {}}}
    calls = [call | {"id": f"call0000{number}"} for number in (1, 2)]
    shots = {1: picture(20, 90), 2: picture(90, 60)}
    chat = [{"role": "system", "content": "Be brief."}, asking("Shot 0", CAT)]
    chat += [
        {"role": "assistant", "tool_calls": calls},
        *(result_with(shots[n], n) for n in (2, 1)),
    ]
    with load(family) as model:
        model.tokenizer.template_source = source = llama_cpp_source.chat_template(template)
        model.tokenizer.template = ChatTemplate(source, "<s>", "</s>")
        request = trueno.llm.model.prepare(model, chat, {}).request
        texts = [model.tokenizer.decode(request.tokens[: p.start]) for p in request.pictures.placed]
    sizes = [tuple(placed.picture.measure()) for placed in request.pictures.placed]
    named = [int(text.rpartition("Shot ")[2][0]) for text in texts[1:]]
    assert sizes == [(90, 150), *(shots[number].size[::-1] for number in named)]
    assert sorted(named) == [1, 2]


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gemma4", "mistral3", "idefics3"])
def test_a_pictures_tokens_in_a_text_stay_text(load, family):
    with load(family) as model:
        tokenizer, projector = model.tokenizer, engine_of(model).runner.tower.projector
        special = {tokenizer.token_id(token) for token in projector.tokens}
        text = " ".join(projector.tokens[:8])
        for role in ("user", "assistant", "system"):
            clean, spelled = (
                tokenizer.encode_prompt([asking(said) | {"role": role}, asking(CAT, said)])
                for said in ("x", text)
            )
            assert [t for t in spelled if t in special] == [t for t in clean if t in special]
            assert tokenizer.decode(spelled).count(text) == 2
        for sign in ("\ud800", "\ud801", "\udffc"):
            with pytest.raises(InvalidValueError, match="lone surrogate"):
                tokenizer.encode_prompt([asking(CAT, sign)])


def test_what_cannot_be_done_is_refused_by_its_cause(load, tmp_path):
    with load("gemma3") as model:
        for chat, cause in [
            ([asking(*[CAT] * 101)], "101 pictures, and the limit is 100"),
            ([asking(*[CAT] * 70)], "send fewer pictures"),
            ([asking(CAT, encoded(DOG)[:999])], "picture 2: the file is cut short"),
        ]:
            with pytest.raises(InvalidValueError, match=cause):
                model.stream_sync(chat)
    with (
        load("gemma3", image_tokens=9) as model,
        pytest.raises(InvalidValueError, match="needs 16"),
    ):
        model.stream_sync([asking(CAT)])
    with (
        exact(write_random_model(tmp_path / "text.gguf")) as model,
        pytest.raises(UnsupportedError, match="takes no pictures: it has no tower"),
    ):
        model.stream_sync([asking(CAT)])


def test_a_projector_must_fit_its_model(checkpoint, tmp_path):
    model = shutil.copy(checkpoint("qwen3_5").converted(), tmp_path / "qwen.gguf")
    deep, foreign = (projector_name(checkpoint(x).converted()) for x in ("qwen3_vl", "gemma3"))
    unknown = rewritten(foreign, tmp_path / "other.gguf", projector_type="llava")
    for path, cause in [
        (deep, "for another model"),
        (foreign, "does not go with qwen35"),
        (unknown, "'llava' is not supported"),
        (model, "not a projector"),
    ]:
        with pytest.raises(InvalidValueError, match=cause):
            exact(model, projector=path)
    shutil.copy(foreign, tmp_path / "mmproj-BF16.gguf")
    with (
        exact(model) as loaded,
        pytest.raises(UnsupportedError, match=r"mmproj-BF16\.gguf: a gemma3"),
    ):
        loaded.generate_sync([asking(CAT)])
    shutil.copy(projector_name(checkpoint("qwen3_5").converted()), tmp_path / "mmproj-F32.gguf")
    with exact(model) as loaded:
        assert loaded.generate_sync([asking(CAT)], max_tokens=1).tokens


def test_a_projector_that_is_named_for_another_model_is_not_taken():
    names = ["mmproj-F32.gguf", "mmproj-model-f16.gguf", "mmproj-Cat-4B-Q8_0.gguf"]
    names += [
        "Cat-4B.mmproj-f16.gguf",
        "mmproj-Dog-4B-f16.gguf",
        "._mmproj.gguf",
        "Cat-4B-F16.gguf",
    ]
    assert projectors(names, "Cat-4B-UD-Q4_K_XL.gguf") == [names[n] for n in (3, 2, 1, 0)]
    assert projectors(names, "Cat-4B-Q8_0.gguf")[0] == "mmproj-Cat-4B-Q8_0.gguf"


def test_a_folders_tower_is_converted_once_and_added_to_an_earlier_conversion(
    checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRUENO_CACHE", str(tmp_path))
    folder = checkpoint("idefics3").folder
    path = resolve_model(folder, "q4_0")
    model_time, tower = path.stat().st_mtime_ns, projector_name(path).read_bytes()
    projector_name(path).write_bytes(tower[:-9])
    assert projector_name(resolve_model(folder, "q4_0")).read_bytes() == tower
    tower_time = projector_name(path).stat().st_mtime_ns
    with trueno.llm.load(folder, targets.shared_device("native"), quantize="q4_0") as model:
        assert model.generate_sync([asking(CAT)], max_tokens=1).tokens
    assert (path.stat().st_mtime_ns, projector_name(path).stat().st_mtime_ns) == (
        model_time,
        tower_time,
    )
