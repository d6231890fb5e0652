"""Schemas, regular expressions and grammars, on a model that knows nothing of them."""

import asyncio
import itertools
import json
import random
import re
import sys

import jsonschema
import llguidance
import pydantic
import pytest

import trueno
from tests.llm.schemas import random_schema
from tests.llm.small import small
from tests.llm.vocabularies import byte_pairs, sentence_pieces
from tests.support import targets
from trueno.llm.text import grammar_trial
from trueno.llm.text.schemas import json_source

HOT = {"temperature": 1.5, "max_tokens": 128}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = small(tmp_path_factory.mktemp("model"))
    with trueno.llm.load(path, targets.shared_device("cpu")) as loaded:
        yield loaded


async def test_200_random_schemas_give_valid_json_whenever_they_stop(model):
    schemas = [random_schema(random.Random(seed)) for seed in range(200)]
    answers = await asyncio.gather(
        *(model.generate("a", json_schema=s, seed=i, **HOT) for i, s in enumerate(schemas))
    )
    stopped = [(s, a) for s, a in zip(schemas, answers, strict=True) if a.finish_reason == "stop"]
    assert len(stopped) >= 180
    for schema, answer in stopped:
        jsonschema.validate(json.loads(answer.text), schema)


@pytest.mark.parametrize(
    ("text", "fits"), [(r'"Z\u00fc"', True), (r'"\ud83e\udd99"', True), (r'"\ud83e"', False)]
)
def test_a_string_may_escape_any_whole_character(text, fits):
    source = json_source({"type": "string"})
    matcher = llguidance.LLMatcher(
        llguidance.LLTokenizer("byte"), json.dumps({"grammars": [source]}), log_level=0
    )
    assert (matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()) == fits


BOUNDS = [-1e9, -1.5, -1, -0.5, 0, 1e-7, 0.05, 0.5, 1, 1.5, 10]


def test_numbers_keep_to_their_bounds_at_and_around_zero():
    letters = llguidance.LLTokenizer("byte")
    numbers = ["-0", "-0.0", "0.0", "1.0", "-1.0", "0.5000000000000000000001", "0.25", "-0.25"]
    numbers += [
        "1.25",
        "-1.25",
        "0.75",
        "-0.75",
        "5",
        "-5",
        "0.00000001",
        "0.01",
        *(f"{b:.7f}" for b in BOUNDS),
    ]
    numbers += [str(bound) for bound in BOUNDS if "e" not in str(bound)]
    names = [("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")]
    for bounds in itertools.combinations(BOUNDS, 2):
        for keys in itertools.product(*names):
            schema = {"type": "number", **dict(zip(keys, bounds, strict=True))}
            grammar = json.dumps({"grammars": [json_source({"items": schema})]})
            start = llguidance.LLMatcher(letters, grammar, log_level=0)
            written = [list(f"[{text}]".encode()) for text in numbers]
            allowed = [
                json.loads(bytes(w))[0] for w in written if start.validate_tokens(w) == len(w)
            ]
            assert all(map(jsonschema.Draft202012Validator(schema).is_valid, allowed)), schema
            assert any(bounds[0] < number < bounds[1] for number in allowed), schema


def test_a_number_above_zero_is_not_zero(model):
    schema = {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}
    eager_to_end = {"logit_bias": {model.tokenizer.eos_id: 100}}
    done = model.generate_sync("a", json_schema=schema, **eager_to_end)
    assert done.finish_reason == "stop" and 0 < float(done.text) <= 0.5


class Leaf(pydantic.BaseModel):
    green: bool


class Tree(pydantic.BaseModel):
    leaves: list[Leaf] = pydantic.Field(min_length=1, max_length=2)


def test_a_pydantic_model_is_a_schema_and_gets_no_other_keys(model):
    for seed in range(5):
        text = model.generate_sync("a", json_schema=Tree, seed=seed, **HOT).text
        assert json.loads(text) == Tree.model_validate_json(text).model_dump()


@pytest.mark.parametrize(
    "more", [{"required": ["a", "b"]}, {"allOf": [{"properties": {"b": {}}, "required": ["b"]}]}]
)
def test_a_key_that_is_required_elsewhere_is_still_allowed(model, more):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], **more}
    assert '"b": ' in model.generate_sync("a", json_schema=schema, max_tokens=16).text


@pytest.mark.parametrize("vocabulary", [byte_pairs, sentence_pieces])
@pytest.mark.parametrize(
    "options",
    [
        {"regex": r" ?Hello/é🦙 (world|[0-9]{3})"},
        {"grammar": 'start: " "? "Hello/é🦙 " WORD\nWORD: "world" | /[0-9]{3}/'},
        {"grammar": 'root ::= " "? "Hello/é🦙 " ("world" | [0-9] [0-9] [0-9])'},
    ],
    ids=["regex", "Lark", "GBNF"],
)
def test_text_matches_in_any_vocabulary(tmp_path, vocabulary, options):
    with trueno.llm.load(small(tmp_path, vocabulary()), targets.shared_device("cpu")) as model:
        for seed in range(4):
            done = model.generate_sync("a", seed=seed, ignore_eos=True, **options, **HOT)
            assert re.fullmatch(" ?Hello/é🦙 (world|[0-9]{3})", done.text)
            assert done.finish_reason == "stop"


async def test_a_mask_holds_one_request_and_leaves_its_neighbour_alone(tmp_path):
    await assert_masks_are_separate(tmp_path, "cpu")


@pytest.mark.slow
async def test_masks_are_separate_on_every_gpu_backend(tmp_path, gpu_target):
    await assert_masks_are_separate(tmp_path, gpu_target)


async def assert_masks_are_separate(tmp_path, target):
    device = targets.shared_device(target, activations="f32")
    with trueno.llm.load(
        small(tmp_path), device, kv_dtype="f32", cache_tokens=256, context=64
    ) as model:
        free = {"max_tokens": 12, "temperature": 1, "seed": 1, "ignore_eos": True}
        alone, before = await model.generate("a", **free), model.stats.steps
        digits = model.stream("b", regex="[0-9]{12}", temperature=1)
        assert await model.generate("a", **free) == alone
        assert re.fullmatch("[0-9]{12}", "".join([piece.text async for piece in digits]))
        assert model.stats.steps - before < 24


CHAIN = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(5000)} | {"5000": {}}
RULES = "".join(f"a{i}: a{i + 1}\n" for i in range(12_000)) + 'a12000: "b"'


def nested(depth):
    return json.loads('{"type": "array", "items": ' * depth + "{}" + "}" * depth)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"regex": "a", "grammar": 'start: "a"'}, "at most one"),
        ({"regex": "(a"}, "not valid.*unclosed group"),
        ({"regex": 3}, "regex must be a string"),
        ({"regex": "a" * 200_001}, "limit is 200,000"),
        ({"regex": "(" * 9000 + ")" * 9000}, "not valid"),
        ({"regex": "((a{1000}){1000}){1000}"}, "too complex"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "what is this"}, "not Lark or GBNF"),
        ({"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000}, "not valid"),
        ({"json_schema": [1]}, "must be a dict"),
        ({"json_schema": {"enum": [{1}]}}, "not JSON"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": nested(300)}, "not valid"),
        ({"json_schema": {"$ref": "#/$defs/0", "$defs": CHAIN}}, "too deep"),
        ({"grammar": "start: a0\n" + RULES}, "too deep"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_enforced_is_refused_at_the_call(model, options, cause):
    with pytest.raises(trueno.TruenoError, match=cause):
        model.stream_sync("a", **options)


def test_a_large_schema_works_and_one_that_takes_too_long_is_refused(model, monkeypatch):
    choices = [f"choice number {i}" for i in range(500)]
    assert json.loads(model.generate_sync("a", json_schema={"enum": choices}).text) in choices
    monkeypatch.setattr(grammar_trial, "MAX_SECONDS", 0.3)
    with pytest.raises(trueno.TruenoError, match="took over"):
        model.stream_sync("a", regex="a?" * 90_000)


def test_a_missing_package_names_the_extra(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ImportError, match="llm extra"):
        model.generate_sync("a", regex="a")
