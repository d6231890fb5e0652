"""Pictures on every route, and on the page, against a real server."""

import anthropic
import httpx
import pytest
from playwright.sync_api import expect

from tests.cli.support import PATIENCE, library_answer
from tests.llm.towers import SeeingCheckpoint, asking, data_url, encoded, picture
from tests.serve.support import AUTHORIZED, KEY, serving
from tests.serve.test_page import browser, finished_replies, page, say  # noqa: F401

CAT, DOG = picture(90, 150), picture(60, 40)
GIVE_FILE = """([kind, bytes]) => {
  const files = new DataTransfer();
  files.items.add(new File([new Uint8Array(bytes)], "cat.png", { type: "image/png" }));
  const event = kind === "drop"
    ? new DragEvent(kind, { dataTransfer: files, bubbles: true })
    : new ClipboardEvent(kind, { clipboardData: files, bubbles: true });
  document.getElementById("question").dispatchEvent(event);
}"""


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return SeeingCheckpoint.of(tmp_path_factory.mktemp("seeing"), "qwen3_vl").converted()


@pytest.fixture(scope="module")
def server(seeing):
    flags = ["--set", "short", "max_tokens=6", "--set", "short", "temperature=0"]
    with serving(seeing.parent, f"short={seeing}", *flags) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


def chat_with(server, part):
    request = {"model": "short", "messages": [{"role": "user", "content": [part]}]}
    address = f"{server.url}/v1/chat/completions"
    return httpx.post(address, json=request, headers=AUTHORIZED, timeout=PATIENCE)


def test_all_three_protocols_give_the_librarys_answer(server, seeing):
    expected = library_answer(seeing, [asking(CAT, "What?")], max_tokens=6)
    assert expected != library_answer(seeing, [asking(DOG, "What?")], max_tokens=6)
    url, text = data_url(CAT), {"type": "text", "text": "What?"}

    def user(*content):
        return [{"role": "user", "content": list(content)}]

    client = server.client()
    part = {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}
    completion = client.chat.completions.create(model="short", messages=user(part, text))
    part = {"type": "input_image", "image_url": url, "detail": "auto"}
    response = client.responses.create(model="short", input=user(part, text))
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    request = {"model": "short", "messages": user({"type": "image", "source": source}, text)}
    messages = anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0).messages
    message = messages.create(**request, max_tokens=6)
    texts = [completion.choices[0].message.content, response.output_text, message.content[0].text]
    assert [text.strip() for text in texts] == [expected.strip()] * 3
    assert messages.count_tokens(**request).input_tokens == completion.usage.prompt_tokens


def test_only_what_is_in_the_request_is_read(server, tmp_path):
    path = tmp_path / "cat.png"
    CAT.save(path)
    for url in (str(path), path.as_uri(), f"{server.url}/page/icon.svg"):
        refused = chat_with(server, {"type": "image_url", "image_url": {"url": url}})
        assert refused.status_code == 400 and "is not fetched" in refused.text
    for part in ({"type": "image", "image": str(path)}, {"type": "image", "number": 0}):
        refused = chat_with(server, part)
        assert refused.status_code == 400 and "only as an image_url" in refused.text
    refused = chat_with(server, {"type": "image_url", "image_url": data_url(CAT)[:2022]})
    assert refused.status_code == 400 and "cut short" in refused.text


def test_a_photograph_may_be_larger_than_the_limit_for_text(server):
    url = data_url(picture(1800, 1800))
    assert len(url) > 8 * 2**20
    answer = chat_with(server, {"type": "image_url", "image_url": {"url": url}})
    assert answer.status_code == 200, answer.text


def test_the_page_takes_pictures_by_paste_and_drop_and_keeps_them(page, seeing):  # noqa: F811
    for count, (kind, image) in enumerate([("paste", DOG), ("paste", CAT), ("drop", DOG)], 1):
        page.evaluate(GIVE_FILE, [kind, list(encoded(image))])
        expect(page.locator("#attached img")).to_have_count(count)
    page.get_by_label("Remove Picture 1").click()
    page.evaluate(GIVE_FILE, ["drop", list(b"no picture")])
    expect(page.locator("#error")).to_contain_text("cat.png is not a picture")
    say(page, "What?")
    finished_replies(page, 1)
    reply = page.evaluate("JSON.parse(Object.values(localStorage).find((x) => x[0] === '{'))")
    expected = library_answer(seeing, [asking(CAT, DOG, "What?")], max_tokens=6)
    assert reply["messages"][1]["content"] == expected
    page.reload()
    expect(page.locator(".user img").first).to_have_js_property("naturalWidth", 150)
    expect(page.locator(".user img")).to_have_count(2)
