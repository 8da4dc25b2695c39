"""The page at `/` in headless Chromium, on a vision model with two ranks, a key and a root path."""

import base64
import json
import os
import re
import shutil
import signal

import pytest

from tests.image_host import data_url, png
from tests.recovery.support import pids, sabotaged_environment
from tests.serving import serving, wait_until
from tests.vision_models import noise

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=40_000)

KEY = "sesame"
ROOT = "/team/llm"
MARKUP = '<img src=x onerror="alert(1)"><script>alert(2)</script><b>&amp;</b>'
FAULT = {"cause": "p2p-broken", "seen": f"It hung. {MARKUP}", "fix": f"Mend it. {MARKUP}"}
CHAT = "**/v1/chat/completions"
CONTEXT = 2048  # and a token is a byte
ENDLESS = {"structured_outputs": {"regex": "[a-z]+"}, "min_tokens": 2000}
MARKDOWN = """\
1. **Red** is `warm`
   ```py
   a = 1
   ```

2. *Blue*

| Name | Size |
|---|--:|
| <b>x</b> | 7 |

```b = 2```

[home](https://example.invalid) ![far](https://example.invalid/a.png) [bad](javascript:f)"""


@pytest.fixture(scope="module")
def browser():
    # The shell is the same engine, without the toolbar that the others draw for each page.
    names = ["chromium-headless-shell", "chromium", "chromium-browser"]
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def server(browser, vision_model, tmp_path_factory):
    folder = shutil.copytree(vision_model.folder, tmp_path_factory.mktemp("page") / "model")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = CONTEXT
    (folder / "config.json").write_text(json.dumps(config))
    flags = ["--dtype", "float32", "-tp", 2, "--max-model-len", CONTEXT, "--root-path", ROOT]
    flags += ["--served-model-name", MARKUP, "other"]
    env = {"VLLM_API_KEY": KEY, "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    env |= sabotaged_environment(folder) | {"SABOTAGE_STEP_SECONDS": "0.005"}
    with serving(folder, *flags, env=env) as running:
        running.http.headers["x-api-key"] = KEY
        yield running


@pytest.fixture
def locked(browser, server):
    """Fails the test on a script's error, a breach of the policy, or a call to anywhere else."""
    page, complaints, calls = browser.new_page(), [], []
    page.on("pageerror", complaints.append)
    page.on("dialog", complaints.append)
    page.on("console", lambda line: "Failed to load" in line.text or complaints.append(line.text))
    page.on("request", lambda request: calls.append(request.url))
    page.goto(server.url + ROOT)
    yield page
    assert page.locator("body :is(script, img[src=x])").count() == 0
    page.close()
    assert complaints == []
    assert [url for url in calls if not url.startswith((server.url + ROOT, "data:"))] == []


@pytest.fixture
def page(locked):
    enter_key(locked, KEY)
    expect(locked.get_by_role("status")).to_have_text("Ready")
    return locked


def enter_key(page, key):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(key)
    page.keyboard.press("Enter")


def say(page, text, **fields):
    """`fields` steer the model, whose weights are random. Returns the reply's element."""
    steer(page, **fields)
    page.get_by_label("Message").fill(text)
    expect(button(page, "Send")).to_be_enabled()
    page.keyboard.press("Enter")
    return page.locator(".reply").last


def steer(page, **fields):
    page.route(CHAT, lambda r: r.continue_(post_data=r.request.post_data_json | fields), times=1)


def exchange(page, text, answer="Yes"):
    """The body that was sent, once the answer has come."""
    with page.expect_request(CHAT) as sent:
        reply = say(page, text, structured_outputs={"choice": [answer]})
    expect(reply.locator("footer")).to_contain_text("first in")
    return sent.value.post_data_json


def contents(body):
    return [message["content"] for message in body["messages"]]


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def pretend(page, status):
    page.unroute("**/status")
    page.route("**/status", lambda route: route.fulfill(json=status))


def test_it_asks_for_the_key_and_keeps_it_for_the_tab(locked):
    enter_key(locked, "wrong")
    expect(locked.get_by_role("alert")).to_have_text("That key is wrong.")
    expect(locked.get_by_role("main")).to_be_hidden()
    enter_key(locked, KEY)
    expect(locked.get_by_role("status")).to_have_text("Ready")
    locked.reload()
    expect(locked.locator("#model")).to_have_text(MARKUP)
    assert locked.get_by_role("link", name="API").evaluate("a => a.pathname") == f"{ROOT}/docs"


def test_the_chats_own_routes_need_the_key(server):
    for method, path in [("GET", "/page/offer"), ("POST", "/page/markdown")]:
        assert server.http.request(method, path, headers={"x-api-key": "no"}).status_code == 401


def test_the_policy_stops_markup_even_if_a_script_let_it_through(browser, server):
    page = browser.new_page()
    page.goto(server.url)
    with pytest.raises(playwright.Error, match="TrustedHTML"):
        page.evaluate("markup => { document.body.innerHTML = markup }", MARKUP)
    page.close()


def test_a_chat_stays_text_and_moves_the_plots(page):
    answer = f"{MARKUP}\n```html\n{MARKUP}\n```\nDone."
    reply = say(page, MARKUP, structured_outputs={"choice": [answer]})
    expect(reply.locator("footer")).to_contain_text("tokens/s")
    assert reply.locator(".answer :is(p, pre)").all_inner_texts() == [MARKUP, MARKUP, "Done."]
    expect(page.locator(".question")).to_have_text(MARKUP)
    expect(page.locator(".plot").first).to_contain_text(re.compile(r"peak [\d,.]+ tokens/s"))
    expect(page.locator(".plot").first).to_contain_text(re.compile(r"\d\.\d a step"))

    assert contents(exchange(page, "Again")) == [MARKUP, answer, "Again"]
    button(page, "Clear").click()
    page.reload()
    expect(button(page, "Why is the sky blue?")).to_be_enabled()


def test_markdown_is_drawn_as_it_comes_and_the_same_after_a_reload(page):
    exchange(page, "Show me", MARKDOWN)
    answer = page.locator(".answer")
    expect(answer.locator("ol > li strong")).to_have_text("Red")
    expect(answer.locator("ol > li pre")).to_have_text("a = 1")
    expect(answer.locator("td")).to_have_text(["<b>x</b>", "7"])
    expect(answer.locator("code")).to_have_text(["warm", "b = 2"])
    expect(answer.get_by_role("link")).to_have_text(["home", "far"])
    assert not {"*", "|", "`"} & set(answer.inner_text())
    streamed = answer.inner_html()
    page.reload()
    expect(page.locator(".reply footer")).to_contain_text("tokens/s")
    assert answer.inner_html() == streamed


def test_a_reply_is_plain_text_where_markdown_cannot_be_had(page):
    page.route("**/page/markdown", lambda route: route.abort())
    exchange(page, "Show me", "**Red**\n\nBlue")
    assert page.locator(".answer").inner_text() == "**Red**\n\nBlue"


def test_code_and_replies_are_copied_from_a_chat_that_fills_the_window(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.evaluate("window.clipboard = navigator.clipboard")
    answer = "So:\n```\nif a:\n  b\n```"
    exchange(page, "Code", answer)
    button(page, "Expand").click()
    assert page.locator("#chat").bounding_box()["width"] > 0.95 * page.viewport_size["width"]
    button(page, "Copy code").click()
    expect(button(page, "Copy code")).to_have_text("Copied")
    assert page.evaluate("clipboard.readText()") == "if a:\n  b"

    page.evaluate("delete Navigator.prototype.clipboard")  # as over plain HTTP from afar
    button(page, "Copy reply").click()
    assert page.evaluate("clipboard.readText()") == answer


def test_old_turns_make_room_once_the_context_is_full(page):
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Max tokens").fill("100000")  # a ceiling, which takes no room from the past
    first, second, third = (letter * (CONTEXT // 3) for letter in "abc")
    exchange(page, first)
    assert contents(exchange(page, second)) == ["Be brief.", first, "Yes", second]
    expect(page.locator(".note").last).to_be_hidden()
    exchange(page, third)
    assert contents(exchange(page, "Hi")) == ["Be brief.", second, "Yes", third, "Yes", "Hi"]
    expect(page.locator(".note").last).to_contain_text("did not see the first 1 turn")


def test_a_double_click_gets_one_answer(page):
    steer(page, structured_outputs={"choice": ["It is a long way to the end."]})
    page.get_by_label("Message").fill("Once")
    button(page, "Send").dblclick()
    expect(page.locator(".reply footer")).to_contain_text("tokens/s")
    expect(page.locator(".answer")).to_have_text(["It is a long way to the end."])


def test_a_message_that_met_an_error_can_be_retried_or_edited(page):
    reply = say(page, "Kept", model="absent")
    expect(reply.get_by_role("alert")).to_contain_text("`absent` does not exist")
    page.route(CHAT, lambda route: route.abort(), times=1)
    button(page, "Retry").click()
    expect(reply.get_by_role("alert")).to_have_text("The server could not be reached.")
    steer(page, structured_outputs={"choice": ["Yes"]})
    button(page, "Retry").click()
    expect(page.locator(".answer")).to_have_text(["Yes"])
    expect(page.locator(".question")).to_have_text(["Kept"])
    button(page, "Edit").click()
    expect(page.get_by_label("Message")).to_have_value("Kept")
    expect(page.locator(".turn")).to_have_count(0)


def test_the_conversation_outlasts_a_visit_to_the_api_and_stays_in_its_tab(page, browser, server):
    exchange(page, "First")
    page.get_by_label("Message").fill("A draft")
    page.get_by_role("link", name="API").click()
    expect(page.locator(".opblock-tag")).to_contain_text(["OpenAI", "Anthropic", "Operations"])
    page.go_back()
    expect(page.get_by_label("Message")).to_have_value("A draft")
    assert contents(exchange(page, "Second")) == ["First", "Yes", "Second"]

    with browser.new_page() as other:
        other.goto(server.url + ROOT)
        enter_key(other, KEY)
        expect(button(other, "Why is the sky blue?")).to_be_enabled()


def test_settings_are_sent_and_remembered(page):
    assert not {"temperature", "top_p", "top_k", "max_tokens"} & set(exchange(page, "One"))
    button(page, "Settings").click()
    chosen = {"Temperature": "0.3", "Top p": "7", "Top k": "5", "Max tokens": "9"}
    for label, value in chosen.items():
        page.get_by_label(label).fill(value)
    page.get_by_label("Model", exact=True).select_option("other")
    page.reload()
    page.get_by_label("Message").fill("Two")
    button(page, "Send").click()
    expect(page.get_by_label("Top p")).to_be_focused()
    page.get_by_label("Top p").fill("0.7")
    expected = {"temperature": 0.3, "top_p": 0.7, "top_k": 5, "max_tokens": 9, "model": "other"}
    assert exchange(page, "Two").items() >= expected.items()


def test_pictures_are_attached_pasted_and_dropped(page):
    files = [png(noise(20, 20, seed)) for seed in range(3)]

    def attach(name, content):
        with page.expect_file_chooser() as chooser:
            button(page, "Attach a picture").click()
        chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": content})

    attach("notes.png", b"no picture")
    expect(page.locator("#notice")).to_contain_text("notes.png is not a picture")
    attach("large.png", png(noise(2100, 2, 0)) + bytes(1 << 20))
    expect(page.locator("#tray img")).to_have_js_property("naturalWidth", 2048)
    button(page, "Remove picture").click()

    attach("a.png", files[0])
    give = """(box, [kind, encoded]) => {
        const data = new DataTransfer();
        const bytes = Uint8Array.from(atob(encoded), (each) => each.charCodeAt(0));
        data.items.add(new File([bytes], "b.png", { type: "image/png" }));
        const init = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
        box.dispatchEvent(new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, init));
    }"""
    for count, kind in enumerate(["paste", "drop"], 1):
        expect(page.locator("#tray img")).to_have_count(count)
        page.get_by_label("Message").evaluate(give, [kind, base64.b64encode(files[count]).decode()])
    expect(page.locator("#tray img")).to_have_count(3)
    (parts,) = contents(exchange(page, "Which?"))
    assert [part["image_url"]["url"] for part in parts[:3]] == list(map(data_url, files))
    page.reload()
    expect(page.locator(".question img")).to_have_count(3)


def test_on_a_phone_the_chat_is_on_the_first_screen(page):
    page.set_viewport_size({"width": 360, "height": 640})
    page.route("**/status", lambda r: r.fulfill(json=r.fetch().json() | {"model": "org/model-7B"}))
    expect(page.locator("#model")).to_have_text("org/model-7B")
    page.unroute_all(behavior="wait")
    page.route("**/status", lambda route: None)  # never answered, so the page stays as it is
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)
    exchange(page, "Tall\n" * 40, f"```\n{'W' * 50}\n```")
    expect(button(page, "Retry")).to_be_in_viewport()
    assert page.evaluate("[scrollY, document.documentElement.scrollWidth]") == [0, 360]


def test_redoc_asks_no_other_host(browser, server):
    with browser.new_page() as page:
        outside = []
        page.route(lambda url: server.url not in url, lambda r: outside.append(r) or r.abort())
        page.goto(f"{server.url}{ROOT}/redoc")
        expect(page.get_by_text("API docs by Redocly")).to_be_attached()
        expect(page.get_by_alt_text("redocly logo")).to_have_count(0)  # it goes when it fails
        assert outside == []


def test_a_reply_goes_on_through_a_recovery(page, server):
    victim = pids(server)[1]
    expect(page.locator(".device").last).to_contain_text(f"pid {victim}")
    expect(page.locator(".routes .chosen").first).to_contain_text(re.compile(r"\d.* a message"))
    answer = say(page, "Go on", **ENDLESS).locator(".answer")
    expect(answer).not_to_be_empty()

    engine = server.status()["replicas"][0]["engine_pid"]
    os.kill(victim, signal.SIGKILL)
    wait_until(lambda: server.status()["state"] == "recovering", "the breakdown")
    os.kill(engine, signal.SIGSTOP)  # so that the recovery lasts until the page has shown it
    try:
        expect(page.get_by_role("status")).to_have_text("Recovering")
        expect(page.locator(".device.blamed")).to_contain_text("Rank 1")
        before = answer.text_content()
    finally:
        os.kill(engine, signal.SIGCONT)
    expect(page.get_by_role("status")).to_have_text("Ready")
    expect(answer).not_to_have_text(before)
    page.keyboard.press("Escape")

    expect(page.locator(".reply .ending")).to_have_text("Stopped")
    assert answer.text_content().startswith(before)
    expect(page.locator(".device").last).to_contain_text(f"pid {pids(server)[1]}")
    (incident,) = server.status()["incidents"]
    expect(page.locator("#incidents")).to_contain_text(incident["seen"])
    expect(page.locator("#incidents .fix")).to_contain_text(incident["fix"].replace("`", ""))


def test_states_that_this_machine_cannot_be_kept_in(page, server):
    page.set_viewport_size({"width": 340, "height": 700})
    status = server.status()
    (replica,) = status["replicas"]
    assert "Loading weights" in [step["phase"] for step in replica["progress"]]

    replica["workers"][1]["host"] = MARKUP
    replica["routes"].append({"name": "nccl", "is_chosen": False, "fault": FAULT})
    status["incidents"] = [FAULT | {"time": "2026-01-02T03:04:05+00:00", "stack": MARKUP * 9}]
    pretend(page, status | {"has_chat_template": False})
    expect(page.locator(".routes .rejected").last).to_contain_text(FAULT["fix"])
    expect(page.locator(".machine h3").last).to_have_text(MARKUP)
    page.get_by_text("Stack").click()
    expect(page.locator("#incidents pre")).to_have_text(MARKUP * 9)
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    with page.expect_response("**/v1/completions") as continued:
        page.get_by_role("button", name="Why is the sky blue?").click()
    assert continued.value.ok

    replica |= {"state": "starting", "progress": [{"phase": "Loading", "done": 1, "total": 4}]}
    pretend(page, status | {"state": "starting"})
    expect(page.get_by_role("progressbar", name="Loading")).to_have_js_property("value", 0.25)

    page.route("**/status", lambda route: route.abort())
    expect(page.get_by_role("status")).to_have_text("Not answering")


def test_a_server_that_shuts_down_says_so_and_then_takes_no_message(page, server):
    """The last test, since it ends the server."""
    reply = say(page, "Go on", **ENDLESS)
    expect(reply.locator(".answer")).not_to_be_empty()
    server.process.terminate()
    expect(page.get_by_role("status")).to_have_text("Shutting down")
    assert server.status()["state"] == "stopping"
    button(page, "Stop").click()
    expect(page.get_by_role("status")).to_have_text("Not answering")
    page.get_by_label("Message").fill("Anyone?")
    page.keyboard.press("Enter")
    expect(button(page, "Send")).to_be_disabled()
    expect(page.get_by_label("Message")).to_have_value("Anyone?")
    expect(page.locator(".turn")).to_have_count(1)
