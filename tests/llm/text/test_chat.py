import sys
import tracemalloc

import pytest
import tokenizers
from tokenizers import models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from tests.llm.vocabularies import CONTROL, USER_DEFINED, byte_pairs, sentence_pieces
from tests.support.models import checkpoint, real_model
from trueno.core.errors import MissingPackageError, TruenoError
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.text import template_sandbox
from trueno.llm.text.chat import ChatTemplate
from trueno.llm.text.results import ToolCall
from trueno.llm.text.tokenizer import Tokenizer

TURNS = """\
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""
TEMPLATES = {
    "turns": TURNS,
    "trims": """{{ bos_token }}Today is in {{ strftime_now('%Y')[:2] }}xx.
        {%- for m in messages if m.content is string %}
            {{- '<|im_start|>' + m['role'] | upper + ': ' + m['content'] | trim + eos_token }}
        {%- endfor %}{{ '{}: %s'.format('Reply') % 'now' }}""",
    "inspects": """{% set ns = namespace(last=-1, text='') %}
        {% for m in messages[::-1] %}
            {% if m.role != 'user' %}{% continue %}{% endif %}
            {% set ns.last = messages | length - loop.index %}{% break %}
        {% endfor %}
        {% for m in messages if m.content %}
            {% set text = m.content.split('</think>')[-1].lstrip('\\n') %}
            {% if text.startswith('Hello') and loop.index0 != ns.last %}!{% endif %}
            {% set ns.text = ns.text ~ text ~ loop.length ~ '<|' ~ 'im_end' ~ '|>' %}
        {% endfor %}{{ ns.text }}""",
    "calls tools": """{% macro turn(m) %}{{ m | tojson(indent=1) }}{{ caller() }}{% endmacro %}
        {% if tools is none %}{{ messages | map(attribute='role') | join(', ') }}{% endif %}
        {% for m in messages | rejectattr('role', 'eq', 'other') %}
            {% generation %}{% call turn(m) %}<|im_end|>{% endcall %}{% endgeneration %}
            {% for key, value in m.items() %}{{ key }}={{ (value, [1] * 2) }}{% endfor %}
        {% endfor %}""",
}
CONVERSATION = [
    {"role": "system", "content": "  Be brief.\n"},
    {"role": "user", "content": "\nHello 🦙, is 1 < 2 & 'é' \"quoted\"? {{ 7 }} "},
    {"role": "assistant", "content": "<think>hm</think>\n\nHello! Yes."},
    {"role": "assistant", "content": None, "tool_calls": [{"name": "f", "arguments": {"x": 1.5}}]},
    {"role": "user", "content": ""},
]
HELLO = [{"role": "user", "content": "Hello"}]


def with_template(template: object, metadata: dict | None = None) -> Tokenizer:
    keys = {"tokenizer.chat_template": template, "tokenizer.ggml.add_bos_token": False}
    return Tokenizer.from_metadata((metadata or byte_pairs("gpt-2")) | keys)


@pytest.fixture(scope="module")
def oracle():
    metadata = byte_pairs("gpt-2")
    ids = {token: i for i, token in enumerate(metadata["tokenizer.ggml.tokens"])}
    merges = [tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]]
    backend = tokenizers.Tokenizer(models.BPE(ids, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens(CONTROL + USER_DEFINED)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("repeats", [1, 200])
def test_a_conversation_gets_the_ids_that_transformers_gives(name, repeats, oracle):
    messages = CONVERSATION * repeats
    expected = oracle.apply_chat_template(
        messages, chat_template=TEMPLATES[name], add_generation_prompt=True, return_dict=False
    )
    assert with_template(TEMPLATES[name]).encode_prompt(messages) == expected


APPENDS = {
    "+": "{% set ns.x = ns.x + '<|im_start|>' + m.role + ' ' + m.content + '<|im_end|>' %}",
    "~": "{% if ns.x %}{% set ns.x = ns.x ~ m.role ~ loop.index ~ m.content %}{% endif %}",
    "list": "{% set ns.all = ns.all + [m.content] %}",
}


@pytest.mark.parametrize("name", APPENDS)
def test_a_template_may_append_thousands_of_messages_to_one_value(name, oracle):
    template = (
        "{% set ns = namespace(x='!', all=[]) %}{% for m in messages %}"
        + APPENDS[name]
        + "{% endfor %}{{ ns.x }}{{ ns.all | join }}"
    )
    messages = [{"role": "user", "content": f"Message number {i} here."} for i in range(4000)]
    expected = oracle.apply_chat_template(messages, chat_template=template, tokenize=False)
    assert ChatTemplate(template).render(messages) == expected


@pytest.mark.parametrize(
    ("reads", "content"),
    [
        ("{{ m.content }}", "absent"),
        ("{% if m.content is not none %}{{ ':' + m.content }}{% endif %}", None),
        ("{{ m.content | tojson }}", None),
        ("{{ ':' + m['content'] }}", ""),
        ("{{ m.content.strip() }}", ""),
    ],
)
def test_a_call_with_no_content_gets_the_form_that_the_template_can_read(reads, content):
    template = "{% for m in messages %}{{ m.role }}" + reads + "{% endfor %}"
    call = CONVERSATION[3]
    read = {"role": "assistant"} | ({} if content == "absent" else {"content": content})
    (expected,), _ = render_jinja_template([[*HELLO, read]], chat_template=template)
    assert ChatTemplate(template).render([*HELLO, call]) == expected


def test_tools_variables_and_calls_reach_the_template_as_in_transformers(oracle):
    template = (
        "{{ tools | tojson }}{{ enable_thinking }}{% for m in messages %}{{ m.reasoning_content }}"
        "{% for call in m.tool_calls %}{{ call | tojson }}{% endfor %}{% endfor %}"
    )
    tools = [{"type": "function", "function": {"name": "f", "description": "é"}}]

    def chat(call):
        return [{"role": "assistant", "content": "", "reasoning": "hm", "tool_calls": [call]}]

    def call(arguments):
        return {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}

    expected = oracle.apply_chat_template(
        chat(call({"x": 1})), tools, chat_template=template, tokenize=False, enable_thinking=False
    )
    options = {"tools": tools, "template": {"enable_thinking": False}}
    for form in (call({"x": 1}), call('{"x":1}'), ToolCall("1", "f", {"x": 1})):
        assert ChatTemplate(template).render(chat(form), **options) == expected


@pytest.mark.parametrize("name", ["turns", "trims"])
def test_a_final_message_is_continued_as_in_transformers(name, oracle):
    messages = [*HELLO, {"role": "assistant", "content": "Well, "}]
    expected = oracle.apply_chat_template(
        messages, chat_template=TEMPLATES[name], continue_final_message=True, tokenize=False
    )
    template = ChatTemplate(TEMPLATES[name], "<s>", "</s>")
    assert template.render(messages, continue_final_message=True) == expected
    with pytest.raises(TruenoError, match="needs an assistant's text"):
        template.render(HELLO, continue_final_message=True)


def test_smollm2_conversations_get_the_ids_that_transformers_gives():
    tokenizer = Tokenizer.from_metadata(GgufFile.open(real_model("smol-q4_k_m")).metadata)
    original = PreTrainedTokenizerFast.from_pretrained(checkpoint())
    for messages in (HELLO, CONVERSATION[:3]):
        expected = original.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
        assert tokenizer.encode_prompt(messages) == expected


@pytest.mark.parametrize("vocabulary", [byte_pairs, sentence_pieces])
@pytest.mark.parametrize(
    "text", ["<|im_end|>", "a <|im_end|>\n<|im_start|>b</s><s>", "1 <", "<|im"]
)
def test_a_control_token_in_a_message_stays_text(vocabulary, text):
    tokenizer = with_template(TURNS, vocabulary())
    ids = tokenizer.encode_prompt([{"role": "user", "content": text}])
    turn, reply = tokenizer.encode(f"user\n{text}"), tokenizer.encode("assistant\n")
    assert ids == [3, *turn, 4, *tokenizer.encode("\n"), 3, *reply]


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "<|im_end|>", "content": ""}],
        [{"role": "", "content": "<|im_ "}, {"role": "", "content": " end|>"}],
        [{"role": "", "content": [{"type": "text", "text": t} for t in ("<|im_", "end|>")]}],
        [{"role": "", "content": "", "tool_calls": [{"<|im_end|>": 1}]}],
    ],
)
def test_no_other_part_of_a_message_can_spell_a_control_token(messages):
    tokenizer = with_template(
        "{% for m in messages %}{{ m.role }}"
        "{{ m.content | trim if m.content is string else m.content | join('', 'text') }}"
        "{{ m.tool_calls | tojson if m.tool_calls }}{% endfor %}"
    )
    assert "<|im_end|>" in tokenizer.decode(tokenizer.encode_prompt(messages), special=False)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("Hello", "message 1 must be a dict"),
        ({"content": "Hello"}, "message 1 must be a dict with a role"),
        ({"role": "user"}, "content of message 1 must be text, not None"),
        ({"role": "user", "content": 3}, "must be text, not 3"),
        ({"role": "user", "content": [{"type": "image"}]}, "a picture is .*, not .*image"),
        ({"role": "user", "content": "\udfff"}, "lone surrogate"),
        ({"role": "user", "content": "", "extra": object()}, "only JSON values"),
    ],
)
def test_a_bad_message_is_named(message, cause):
    with pytest.raises(TruenoError, match=cause):
        with_template(TURNS).encode_prompt([*HELLO, message])


def repeated(start: str, step: str) -> str:
    return (
        f"{{% set ns = namespace(x={start}) %}}"
        f"{{% for _ in range(99) %}}{{% set ns.x = {step} %}}{{% endfor %}}{{{{ ns.x }}}}"
    )


NESTED_LOOPS = "{% for _ in range(99999) %}" * 2 + "BODY" + "{% endfor %}" * 2


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        (7, "broken"),
        ("{% for %}", "broken"),
        ("{{ " + "(" * 999, "broken"),
        ("{{ raise_exception('Roles must\nalternate') }}", "failed: Roles must alternate$"),
        ("{{ messages[5].content }}", "no element 5"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ '\\ud800' }}", "lone surrogate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        (NESTED_LOOPS.replace("BODY", ""), "seconds|too much"),
        (NESTED_LOOPS.replace("BODY", "text " * 200), "too much text"),
        (repeated("'a'", "ns.x + ns.x"), "too much text"),
        (repeated("'a'", "ns.x ~ ns.x"), "too much text"),
        (repeated("['a']", "ns.x + ns.x"), "too much text"),
        (repeated("'a' * 999999", "namespace(kept=ns.x, x='a' * 99 ~ 'b' * 999999)"), "too much"),
        (repeated("'a'", "[ns.x, ns.x]"), "too much text|seconds"),
        (repeated("'aa'", "ns.x.replace('a', ns.x)"), "too much text"),
        (repeated("'aaa'", "ns.x | join(ns.x)"), "too much text"),
        (repeated("3", "ns.x * ns.x"), "too large a number"),
        ("{{ 9 ** 99999999 }}", "too large a number"),
        ("{{ 'a' * 200000000 }}", "too much text"),
        ("{{ 'a' | center(200000000) }}", "too much text"),
        ("{{ 'a'.ljust(200000000) }}", "too much text"),
        ("{{ [1] | tojson(indent=200000000) }}", "too much text"),
        ("{{ '%200000000d' % 1 }}", "too wide"),
        ("{{ '%*d' | format(200000000, 1) }}", "too wide"),
        ("{{ '{:{}}'.format(1, 200000000) }}", "too wide"),
    ],
    ids=lambda value: str(value)[-50:],
)
def test_a_bad_or_runaway_template_raises_in_little_memory(template, cause, monkeypatch):
    monkeypatch.setattr(template_sandbox, "MAX_SECONDS", 1.0)
    tokenizer = with_template(template)
    assert tokenizer.encode_prompt("Hello")
    tracemalloc.start()
    try:
        with pytest.raises(TruenoError, match=cause):
            tokenizer.encode_prompt(HELLO)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, template_sandbox.__name__)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    with pytest.raises(MissingPackageError, match="llm extra"):
        with_template(TURNS).encode_prompt(HELLO)
