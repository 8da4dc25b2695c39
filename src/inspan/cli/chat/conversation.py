"""A chat's history, and its turns in a terminal. Replies go to stdout and all else to stderr."""

import asyncio
import contextlib
import io
import signal
import sys

from inspan.cli.client.api import ApiClient, Server
from inspan.cli.client.replies import Chunk
from inspan.cli.terminal import one_line, printable
from inspan.core.errors import InspanError


class Chat:
    def __init__(self, server: Server, model: str | None, system_prompt: str | None) -> None:
        self._server = server
        self.model = model or asyncio.run(self._first_model())
        self._history = [{"role": "system", "content": system_prompt}] if system_prompt else []
        for stream in (sys.stdin, sys.stdout):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="replace")  # the terminal's encoding may lack a character

    def ask(self, message: str) -> None:
        """Print the reply as it comes. The history keeps as much of it as the user saw."""
        question = {"role": "user", "content": message}
        reply = _Reply()
        try:
            asyncio.run(self._stream([*self._history, question], reply))
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None
        finally:
            reply.close()
            if reply.text:
                self._history += [question, {"role": "assistant", "content": reply.text}]

    async def _first_model(self) -> str:
        async with ApiClient(self._server) as client:
            return await client.first_model()

    async def _stream(self, messages: list[dict[str, str]], reply: "_Reply") -> None:
        # asyncio.run's own handler sleeps through a Ctrl-C that comes just before the loop waits.
        task = asyncio.current_task()
        assert task
        task.get_loop().add_signal_handler(signal.SIGINT, task.cancel)
        async with ApiClient(self._server) as client:
            body = {"model": self.model, "messages": messages}
            await client.stream("/chat/completions", body, reply.show)


class _Reply:
    def __init__(self) -> None:
        self.text = ""
        self._is_reasoning = False
        self._hit_limit = False

    def show(self, chunk: Chunk) -> None:
        for choice in chunk.choices or []:
            if choice.reasoning:
                self._is_reasoning = True
                _note(printable(choice.reasoning), end="")
            if choice.answer:
                self._end_reasoning()
                self.text += choice.answer
                print(printable(choice.answer), end="", flush=True)
            self._hit_limit |= choice.finish_reason == "length"

    def close(self) -> None:
        self._end_reasoning()
        if self.text:
            print(flush=True)
        if self._hit_limit:
            _note("(The reply was cut at the server's length limit.)")

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            _note("")


def converse(chat: Chat) -> None:
    """A turn for each line of input. A person can go on after a fault; a pipe cannot."""
    is_person = sys.stdin.isatty()
    if is_person:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - gives input() line editing and recall
        _note(f"Chatting with {one_line(chat.model)}. Ctrl-C stops a reply, Ctrl-D leaves.")
    while True:
        try:
            message = input("> " if is_person else "")
            if message.strip():
                chat.ask(message)
        except EOFError:
            if is_person:
                _note("")
            return
        except (KeyboardInterrupt, InspanError) as stop:
            if not is_person:
                raise
            _note(str(stop))


def _note(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)
