"""The chat page, in a headless Chromium, against a real server on the loopback address."""

import json
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.cli.support import PATIENCE, library_answer, user
from tests.serve.support import AUTHORIZED, KEY, eventually, serving
from trueno.llm.synthetic import write_random_model

#: What a model must answer, by the name under which it is served.
SAYINGS = {
    "html": '<img src=x onerror="document.title=1"><script>document.title=1</script> '
    "[a](javascript:alert(1)) ![b](http://127.0.0.1:9/b.png)",
    "markdown": "# Title\n**Bold** and `x_y`\n1. one\n   - inner\n2. two\n"
    "```py\nif a < b:\n    pass\n```\n| h |\n| - |\n| c |",
}

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("page") / "tiny.gguf")


@pytest.fixture(scope="module")
def server(tiny):
    flags = [f"{name}={tiny}" for name in ("short", "endless", *SAYINGS)]
    flags += ["--set", "short", "max_tokens=6", "--set", "short", "temperature=0"]
    flags += ["--set", "short", "context=128", "--set", "endless", "ignore_eos=true"]
    flags += ["--set", "endless", "context=100000"]
    for name, text in SAYINGS.items():
        flags += ["--set", name, f"grammar=start: {json.dumps(text)}"]
    with serving(tiny.parent, *flags) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    assert program, "the page's tests need Chromium on PATH"
    with sync_playwright() as playwright:
        # It may look up no name, so it reaches nothing but the server's own address.
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=program, args=[offline, "--disable-gpu"])


@pytest.fixture
def page(browser, server):
    """The page, once its user has entered the key. It must cause no error or foreign request."""
    page, troubles = browser.new_page(), []
    page.set_default_timeout(PATIENCE * 1000)
    page.on("pageerror", troubles.append)
    page.on("request", lambda sent: sent.url.startswith(server.url) or troubles.append(sent.url))
    page.on("console", lambda line: "Security Policy" in line.text and troubles.append(line.text))
    page.goto(server.url)
    enter_key(page, KEY)
    expect(page.get_by_label("Model", exact=True)).to_have_value("short")
    yield page
    page.close()
    assert not troubles


def enter_key(page, key):
    page.locator("#key").fill(key)
    page.keyboard.press("Enter")


def say(page, text, model=None):
    if model:
        page.get_by_label("Model", exact=True).select_option(model)
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def finished_replies(page, count):
    expect(page.locator('.assistant[aria-busy="false"]')).to_have_count(count)
    return page.locator(".assistant .markdown")


def stored(page):
    entries = page.evaluate("({...localStorage})")
    (chat,) = [json.loads(text) for key, text in entries.items() if key.startswith("trueno.chat")]
    return [{key: message[key] for key in ("role", "content")} for message in chat["messages"]]


def test_a_chat_follows_its_system_prompt_and_survives_a_reload(page, tiny):
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    messages = [{"role": "system", "content": "Be brief."}]
    for turn, question in enumerate(["one", "two"], 1):
        say(page, question)
        finished_replies(page, turn)
        messages.append(user(question))
        answer = library_answer(tiny, messages, max_tokens=6)
        messages.append({"role": "assistant", "content": answer})
    assert stored(page) == messages[1:]
    shown = page.locator("#messages").inner_text()
    page.reload()
    expect(page.locator("#context")).to_contain_text("of 128 tokens")
    assert page.locator("#messages").inner_text() == shown and "6 tokens" in shown


def test_an_edit_and_a_retry_replace_the_turns_after_them(page, tiny):
    for turn, question in enumerate(["one", "two"], 1):
        say(page, question)
        finished_replies(page, turn)
    page.get_by_role("button", name="Edit").first.press("Enter")
    page.get_by_label("Edited message").fill("three")
    page.keyboard.press("Enter")
    finished_replies(page, 1)
    answer = library_answer(tiny, [user("three")], max_tokens=6)
    assert stored(page) == [user("three"), {"role": "assistant", "content": answer}]
    page.get_by_label("Model", exact=True).select_option("html")
    page.get_by_role("button", name="Retry").click()
    expect(finished_replies(page, 1)).to_contain_text("<img")


def test_stop_keeps_what_has_arrived_and_frees_the_model(page, server):
    say(page, "Go on.", model="endless")
    expect(page.get_by_role("status")).to_have_text("Writing…")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".facts")).to_contain_text("Stopped")
    assert stored(page)[1]["content"] and eventually(server.is_idle)


def test_an_error_is_shown_and_the_question_can_be_mended(page):
    say(page, "far too long " * 200)
    expect(page.locator("#error")).to_contain_text("maximum context length is 128")
    page.get_by_role("button", name="Edit").click()
    page.get_by_label("Edited message").fill("short")
    page.keyboard.press("Enter")
    expect(page.locator(".facts")).to_contain_text("6 tokens")
    expect(page.locator("#error")).to_be_hidden()


def test_html_in_a_question_or_a_reply_stays_text(page):
    say(page, SAYINGS["html"], model="html")
    expect(finished_replies(page, 1)).to_contain_text("<script>document.title=1</script> [a](java")
    assert page.locator("#messages :is(img, script), #chats :is(img, script)").count() == 0
    assert page.locator("#messages a").count() == 1 and page.title() == "trueno"
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")


def test_markdown_is_formatted_and_fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 640})
    say(page, "Hi", model="markdown")
    reply = finished_replies(page, 1)
    parts = {"h2": "Title", "strong": "Bold", "p code": "x_y", "ol > li ul": "inner", "td": "c"}
    assert {selector: reply.locator(selector).inner_text() for selector in parts} == parts
    assert reply.locator("pre").inner_text() == "if a < b:\n    pass"
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(page.get_by_role("navigation")).to_be_hidden()
    page.get_by_role("button", name="Chats").click()
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("article")).to_have_count(0)


def test_reasoning_is_folded_until_it_is_opened(page):
    reply = {"role": "assistant", "content": "Yes.", "reasoning": "Let me see."}
    chat = {"id": "x", "system": "", "temperature": "", "messages": [user("Is it?"), reply]}
    page.evaluate("text => localStorage.setItem('trueno.chat.x', text)", json.dumps(chat))
    page.evaluate("localStorage.setItem('trueno.chat.damaged', '{')")
    page.reload()
    page.get_by_role("button", name="Is it?", exact=True).click()
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.get_by_text("Reasoning", exact=True).press("Enter")
    expect(page.get_by_text("Let me see.")).to_be_visible()


def test_a_wrong_key_is_asked_for_again(browser, server):
    page = browser.new_page()
    page.goto(server.url)
    enter_key(page, "wrong")
    expect(page.get_by_text("The server refused that key.")).to_be_visible()
    enter_key(page, KEY)
    expect(page.get_by_label("Model", exact=True)).to_have_value("short")
    page.close()


def test_only_the_pages_own_origin_gets_in(server):
    statuses = {
        server.url: 200,
        f"http://127.0.0.1:{server.port + 1}": 403,
        f"http://localhost:{server.port}": 403,
    }
    for origin, status in statuses.items():
        response = httpx.get(f"{server.url}/v1/models", headers=AUTHORIZED | {"Origin": origin})
        assert response.status_code == status
    assert httpx.get(f"{server.url}/page/__init__.py").status_code == 401
