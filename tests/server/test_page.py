"""The page at `/` in headless Chromium, on two ranks, behind an API key and a root path."""

import os
import re
import shutil
import signal

import pytest

from tests.recovery.support import pids, sabotaged_environment
from tests.serving import serving, wait_until, write_tiny_model

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=40_000)

KEY = "sesame"
ROOT = "/team/llm"
MARKUP = '<img src=x onerror="alert(1)"><script>alert(2)</script><b>&amp;</b>'
FAULT = {"cause": "p2p-broken", "seen": f"It hung. {MARKUP}", "fix": f"Mend it. {MARKUP}"}
CHAT = "**/v1/chat/completions"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("page"))
    flags = ["--load-format", "dummy", "-tp", 2, "--max-model-len", 2048, "--root-path", ROOT]
    env = {"VLLM_API_KEY": KEY, "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    env |= sabotaged_environment(folder) | {"SABOTAGE_STEP_SECONDS": "0.02"}
    with serving(folder, *flags, "--served-model-name", MARKUP, env=env) as running:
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
    assert [url for url in calls if not url.startswith(server.url + ROOT)] == []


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
    page.route(CHAT, lambda r: r.continue_(post_data=r.request.post_data_json | fields), times=1)
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".reply").last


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
    assert reply.locator(".answer > *").all_inner_texts() == [MARKUP, MARKUP, "Done."]
    expect(page.locator(".question")).to_have_text(MARKUP)
    expect(page.locator(".plot").first).to_contain_text(re.compile(r"peak [\d,.]+ tokens/s"))

    with page.expect_request(CHAT) as second:
        refused = say(page, "Again", max_tokens=10**6)
    sent = [message["content"] for message in second.value.post_data_json["messages"]]
    assert sent == [MARKUP, answer, "Again"]
    expect(refused.locator(".problem")).to_contain_text("maximum context length")
    page.get_by_role("button", name="Clear").click()
    expect(page.get_by_text("Try the model")).to_be_visible()


def test_a_reply_goes_on_through_a_recovery(page, server):
    victim = pids(server)[1]
    expect(page.locator(".device").last).to_contain_text(f"pid {victim}")
    expect(page.locator(".routes .chosen").first).to_contain_text(re.compile(r"\d.* a message"))
    answer = say(page, "Go on", ignore_eos=True).locator(".answer")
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

    expect(page.locator(".reply footer")).to_have_text("Stopped")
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
