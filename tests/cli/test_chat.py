import contextlib
import io
import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from inspan.cli.main import main
from inspan.core.deadline import Deadline
from tests.cli.mock_api import DONE, WAIT_SECONDS, delta, event, mock_api, refusing_url

CHAT = [sys.executable, "-m", "inspan", "chat"]


def says(*pieces, finish_reason="stop"):
    chunks = [delta(content=piece) for piece in pieces]
    return lambda call: call.stream(delta(role="assistant"), *chunks, delta(finish_reason), DONE)


def turns(call):
    return [(message["role"], message["content"]) for message in call.body["messages"]]


@pytest.fixture
def chat(capsys, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def run(url, *flags, typed=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        return main(["chat", "--url", url, *flags]), *capsys.readouterr()

    return run


def test_a_quick_message_prints_only_the_reply_of_the_first_model(chat):
    with mock_api(says("Hel", "lo é")) as api:
        assert chat(api.url, "-q", "Hi") == (0, "Hello é\n", "")
    (call,) = api.calls
    assert (call.path, call.body["model"]) == ("/v1/chat/completions", "first")
    assert "Authorization" not in call.headers


def test_flags_and_history_reach_the_server(chat):
    flags = "--model-name", "second", "--api-key", "key", "--system-prompt", "Be brief."
    with mock_api(says("A", "nswer")) as api:
        assert chat(api.url, *flags, typed="one\n\ntwo\n") == (0, "Answer\nAnswer\n", "")
    _, last = api.calls
    assert (last.body["model"], last.headers["Authorization"]) == ("second", "Bearer key")
    assert turns(last) == [
        ("system", "Be brief."),
        ("user", "one"),
        ("assistant", "Answer"),
        ("user", "two"),
    ]


def test_the_key_can_come_from_the_environment(chat, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "from-env\n")
    with mock_api(says("ok")) as api:
        chat(api.url, "-q", "Hi")
    assert api.calls[0].headers["Authorization"] == "Bearer from-env"


def test_reasoning_is_shown_apart_and_not_sent_back(chat):
    def script(call):
        call.stream(delta(reasoning_content="Hmm\x1b"), delta("stop", content="Yes"), DONE)

    with mock_api(script) as api:
        assert chat(api.url, typed="a\nb\n") == (0, "Yes\n" * 2, "Hmm\\x1b\n" * 2)
    assert turns(api.calls[1])[1] == ("assistant", "Yes")


def test_a_reply_that_was_cut_says_so(chat):
    with mock_api(says("Once upon", finish_reason="length")) as api:
        assert "length limit" in chat(api.url, "-q", "Hi")[2]


def test_model_text_cannot_command_the_terminal(chat):
    with mock_api(says("a\x1b", "[2J\x9b1m\x07\x08\r\n\tb")) as api:
        assert chat(api.url, "-q", "Hi")[1] == "a\\x1b[2J\\x9b1m\\x07\\x08\n\tb\n"


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (lambda c: c.respond(401, '{"error": "Unauthorized"}'), "401: Unauthorized\nFix: Give"),
        (lambda c: c.respond(400, '{"error": {"message": "long\\u001b"}}'), "400: long\\x1b\n"),
        (lambda c: c.respond(404, '{"detail": "Not Found"}'), "404: Not Found\n"),
        (lambda c: c.respond(502, "<h1>Bad\ngateway</h1>" * 9999), "502: <h1>Bad gateway"),
        (lambda c: c.respond(307, "", Location="/elsewhere"), "redirects to /elsewhere"),
        (lambda c: c.respond(200, "{}"), "not a stream"),
        (lambda c: c.wfile.write(b"SSH-2.0\r\n\r\n"), "does not answer in HTTP"),
        (lambda c: None, "connection broke"),
        (lambda c: c.begin(delta(content="half")), "connection broke"),
        (lambda c: c.stream(delta(content="half")), "ended in the middle"),
        (lambda c: c.stream(b"data: {\xff\n\n"), "not in OpenAI's form"),
        (lambda c: c.stream(event({"choices": 3})), "not in OpenAI's form"),
        (lambda c: c.stream(event({"error": {"message": "died"}}), DONE), "reply: died\n"),
    ],
)
def test_a_fault_is_explained_in_two_lines(chat, script, words):
    with mock_api(script) as api:
        status, _, errors = chat(api.url, typed="one\ntwo\n")
    assert (status, len(api.calls)) == (1, 1)
    assert "[request-failed]" in errors and words in errors
    assert errors.count("\n") == 2 and len(errors) < 700


@pytest.mark.parametrize("begins", [False, True])
def test_a_silent_server_is_given_up_on(chat, begins):
    def script(call):
        if begins:
            call.begin(delta(content="half"))
        call.wait_for_hang_up()

    with mock_api(script) as api:
        status, _, errors = chat(api.url, "-q", "Hi", "--model-name", "m", "--timeout", "0.3")
    assert status == 1 and "stayed silent" in errors


def test_a_server_that_is_not_there_is_named(chat):
    with refusing_url() as url:
        status, _, errors = chat(url)
    assert status == 1
    assert f"[server-unreachable] Cannot connect to {url}/v1: Connection refused" in errors


def test_a_server_without_models_is_explained(chat):
    with mock_api(says("unused"), models=()) as api:
        status, _, errors = chat(api.url)
    assert status == 1 and "lists no model" in errors


@pytest.mark.parametrize("flags", [("-q", " "), ("--timeout", "0"), ("--api-key", "se\ncret")])
def test_a_bad_flag_is_refused_before_any_request(chat, flags):
    with mock_api(says("unused")) as api:
        status, _, errors = chat(api.url, *flags, typed="Hi\n")
    assert (status, api.calls) == (2, [])
    assert "[bad-setting]" in errors and "cret" not in errors


def test_a_reader_that_leaves_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    with mock_api(says("Hello")) as api, open(writer, "wb") as stdout:
        command = [*CHAT, "--url", api.url, "-q", "Hi"]
        ended = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, timeout=WAIT_SECONDS)
    assert (ended.returncode, ended.stderr) == (0, b"")


class Terminal:
    def __init__(self, process, screen):
        self.process = process
        self._screen = screen
        self._unread = b""

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def expect(self, words):
        deadline = Deadline(repr(words), WAIT_SECONDS)
        poller = select.poll()
        poller.register(self._screen, select.POLLIN)
        while words.encode() not in self._unread:
            assert poller.poll(deadline.remaining * 1000), f"{deadline}, after {self._unread}"
            self._unread += os.read(self._screen, 4096)
        self._unread = self._unread.partition(words.encode())[2]


@contextlib.contextmanager
def chat_in_terminal(url):
    screen, inside = pty.openpty()
    # Background jobs inherit an ignored SIGINT, which a terminal's foreground job never has.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen([*CHAT, "--url", url], stdin=inside, stdout=inside, stderr=inside)
    signal.signal(signal.SIGINT, previous)
    os.close(inside)
    try:
        yield Terminal(process, screen)
    finally:
        process.kill()
        process.wait(WAIT_SECONDS)
        os.close(screen)


def test_a_person_stops_a_reply_outlives_a_fault_and_leaves():
    def script(call):
        if call.number == 0:
            call.begin(delta(content="Endless"))
            call.wait_for_hang_up()
        elif call.number == 1:
            call.respond(400, '{"error": {"message": "Too long."}}')
        else:
            says("Fine")(call)

    with mock_api(script) as api, chat_in_terminal(api.url) as terminal:
        terminal.expect("> ")
        terminal.type("one\n")
        terminal.expect("Endless")
        terminal.process.send_signal(signal.SIGINT)
        terminal.expect("> ")
        assert api.hung_up.wait(WAIT_SECONDS)
        for line, answer in [("two\n", "Too long."), ("three\n", "Fine")]:
            terminal.type(line)
            terminal.expect(answer)
            terminal.expect("> ")
        terminal.type("\x04")
        assert terminal.process.wait(WAIT_SECONDS) == 0
    assert turns(api.calls[2]) == [("user", "one"), ("assistant", "Endless"), ("user", "three")]
