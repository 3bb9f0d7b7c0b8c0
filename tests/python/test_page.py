"""The chat page in headless Chromium, as a user works it."""

import re

import pytest
from browsing import chromium, visit
from markdown_cases import ANSWER, HOSTILE
from paths import ROOT
from playwright.sync_api import expect
from serving import Server

CHAT = "**/v1/chat/completions"
PASTE = "navigator.clipboard.readText()"
SPEED = re.compile(r"^\d+ tokens · \d+\.\d tokens/s$")


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, scripted):
    with visit(browser, scripted.url + "/", permissions=["clipboard-read"]) as page:
        expect(page.locator("#model")).to_have_text("tiny")
        yield page


def box(page):
    return page.get_by_role("textbox", name="Message")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def send(page, text):
    """The request's body."""
    box(page).fill(text)
    with page.expect_request(CHAT) as sent:
        box(page).press("Enter")
    return sent.value.post_data_json


def ask(page, text):
    """The request's body, once its reply has ended."""
    body = send(page, text)
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    return body


def user(text):
    return {"role": "user", "content": text}


def wait_until_idle(server):
    server.wait_for(lambda: server.metric("vllm:num_requests_running") == 0)


def test_every_file_is_served_whole_under_a_strict_policy(scripted):
    files = [file for file in (ROOT / "src/server/page").iterdir() if file.suffix != ".c"]
    assert files
    for file in files:
        reply = scripted.get("/" if file.name == "index.html" else f"/page/{file.name}")
        assert reply.body == file.read_bytes()
        assert reply.headers["X-Content-Type-Options"] == "nosniff"
        policy = reply.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and not re.search(r"unsafe|\*|:", policy)


def test_a_conversation_with_reasoning_and_markdown(page, scripted):
    scripted.script(f"<think>Be *brief* 😀</think>{ANSWER}")
    ask(page, "Explain")
    expect(page.get_by_role("heading", name="Binary search")).to_be_visible()
    expect(page.get_by_role("cell", name="1,000,000")).to_be_visible()
    expect(page.locator(".speed")).to_have_text(SPEED)
    expect(page.locator(".reasoning")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.locator(".reasoning")).to_have_text("Be brief 😀")

    page.locator(".copy-code").click()
    code = ANSWER.split("```python\n")[1].split("\n```")[0]
    scripted.wait_for(lambda: page.evaluate(PASTE) == code)  # without the permission to write
    page.context.grant_permissions(["clipboard-write"])
    page.locator(".copy-reply").click()
    scripted.wait_for(lambda: page.evaluate(PASTE).strip() == ANSWER.strip())
    page.set_viewport_size({"width": 320, "height": 600})
    overflows = "all => all.filter((node) => node.scrollWidth > 320).length"
    assert page.locator("html, main").evaluate_all(overflows) == 0

    scripted.script("Fine")
    question, reply, second = ask(page, "More")["messages"]
    assert (question, second) == (user("Explain"), user("More"))
    assert (reply["content"].strip(), reply["reasoning_content"]) == (
        ANSWER.strip(),
        "Be *brief* 😀",
    )


def test_a_reply_streams_until_stop_or_a_new_chat_cancels_it(page, scripted):
    scripted.script("la ", repeats=True, step_ms=50)
    aborted = scripted.metric("vllm:request_success_total", finished_reason="abort")
    send(page, "Sing")
    expect(page.locator(".answer")).to_contain_text("la la")
    expect(page.locator(".speed")).to_have_text(SPEED)
    assert scripted.metric("vllm:num_requests_running") == 1
    press(page, "Stop")
    wait_until_idle(scripted)
    expect(page.locator(".ending")).to_have_text("Stopped.")
    expect(box(page)).to_be_focused()

    assert send(page, "Again")["messages"][1]["content"].startswith("la la")
    expect(page.locator(".answer").last).to_contain_text("la")
    press(page, "New chat")
    wait_until_idle(scripted)
    assert scripted.metric("vllm:request_success_total", finished_reason="abort") == aborted + 2
    expect(page.get_by_role("article")).to_have_count(0)
    scripted.script("Hello")
    assert ask(page, "Hi")["messages"] == [user("Hi")]


def test_hostile_text_stays_text(page, scripted):
    text = "\n\n".join(HOSTILE)
    scripted.script(f"<think>{text}</think>{text}")
    ask(page, text)
    page.get_by_text("Reasoning").click()
    for part in [".question", ".reasoning", ".answer"]:
        expect(page.locator(part)).to_contain_text(HOSTILE[0])
    expect(page.locator("#turns :is(script, img, iframe, style, svg, form)")).to_have_count(0)
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")


def test_only_changed_settings_are_sent(page, scripted):
    plain = ask(page, "Hi")
    assert plain.keys() == {"messages", "stream", "timings_per_token"}
    press(page, "New chat")
    press(page, "Settings")
    defaults = scripted.get("/props").json["default_generation_settings"]["params"]
    for field in page.locator("dialog input:not([name=seed], [name=max_tokens])").all():
        shown = float(field.get_attribute("placeholder"))
        assert shown == pytest.approx(defaults[field.get_attribute("name")])
    typed = {"System prompt": "Be brief.", "Temperature": "0", "Token limit": "3", "Seed": "7"}
    for label, value in (typed | {"Top-k": str(defaults["top_k"]), "Top-p": "2"}).items():
        page.get_by_label(label).fill(value)
    page.keyboard.press("Escape")

    box(page).fill("Hi")
    box(page).press("Enter")
    expect(page.get_by_label("Top-p")).to_be_focused()
    page.get_by_label("Top-p").fill("0.5")
    press(page, "Done")
    messages = [{"role": "system", "content": "Be brief."}, user("Hi")]
    changed = {"messages": messages, "temperature": 0, "top_p": 0.5, "max_tokens": 3, "seed": 7}
    assert ask(page, "Hi") == plain | changed
    expect(page.locator(".answer")).to_have_text("Hel")
    expect(page.locator(".ending")).to_contain_text("token limit")


def test_only_a_plain_enter_on_some_text_sends(page):
    page.keyboard.press("Enter")
    page.keyboard.type("a")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("b")
    box(page).dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    with page.expect_request(CHAT) as sent:
        page.keyboard.type("c\n")
    assert sent.value.post_data_json["messages"] == [user("a\nbc")]


def test_a_key_a_prefix_and_errors_that_keep_the_text(browser, tiny_model):
    flags = ["--api-key", "sesame", "--api-prefix", "/llm", "--ctx-size", 256]
    with (
        Server(tiny_model, *flags, scripted=True, wait=False) as server,
        visit(browser, server.url + "/llm") as page,
    ):
        alert, key = page.get_by_role("alert"), page.get_by_label("API key")
        server.wait_for(lambda: server.get("/llm/health").status == 200)
        ask(page, "Hi")
        expect(alert).to_contain_text("needs an API key")
        key.fill("wrong")
        key.press("Enter")
        expect(alert).to_contain_text("refused that API key")
        key.fill("sesame")
        key.press("Enter")
        expect(key).to_be_hidden()
        expect(box(page)).to_have_value("Hi")

        ask(page, "x" * 300)
        expect(alert).to_contain_text(re.compile(r"has 3\d\d tokens.* holds 256"))
        expect(box(page)).to_have_value("x" * 300)
        assert ask(page, "Hi")["messages"] == [user("Hi")]
        expect(page.get_by_role("article")).to_have_text(["Hi", re.compile("Hello")])
        expect(alert).to_be_empty()

        server.script("la ", repeats=True, step_ms=200)
        send(page, "Sing")
        expect(page.locator(".answer").last).to_contain_text("l")
        server.process.kill()
        server.process.wait()
        expect(alert).to_contain_text("connection to the server was lost")
        expect(page.locator(".ending").last).to_contain_text("error")


def test_the_page_waits_while_the_model_loads(page):
    loading = {"error": {"message": "Loading model", "type": "unavailable_error", "code": 503}}
    page.route(re.compile("/props|/v1/"), lambda call: call.fulfill(status=503, json=loading))
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("Loading model")
    ask(page, "Early")
    page.unroute_all()
    expect(page.locator("#model")).to_have_text("tiny")
    expect(page.get_by_role("alert")).to_be_empty()
    expect(box(page)).to_have_value("Early")
