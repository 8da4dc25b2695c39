"""What a request past a limit costs: the time to refuse it, memory, and a neighbour's longest gap.

    python -m benchmarks.limits

It starts a tiny model with a context of 262,144 tokens on loopback, with the default limits.
"""

import contextlib
import json
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from tests.serving import serving, write_tiny_model

GOAL_SECONDS = 3.0
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
STALLED_CLIENTS = 100


def prompt(**fields):
    return json.dumps({"prompt": "a", "max_tokens": 1} | fields).encode()


def said(*messages):
    return json.dumps({"messages": messages}).encode()


def call(arguments):
    return {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }


CASES = {
    "a 300 MB body": lambda: (TEXT, b" " * 300_000_000),
    "the same in chunks": lambda: (TEXT, b" " * 300_000_000),
    "a 20 MB prompt": lambda: (TEXT, prompt(prompt="word " * 4_000_000)),
    "a 20 MB message": lambda: (CHAT, said({"role": "user", "content": "word " * 4_000_000})),
    "a prompt just within prompt_bytes": lambda: (TEXT, prompt(prompt="word " * 838_000)),
    "200,000 nested brackets": lambda: (TEXT, b'{"a": %b}' % (b"[" * 200_000 + b"]" * 200_000)),
    "ten million empty lists": lambda: (TEXT, b'{"a": [%b[]]}' % (b"[]," * 10**7)),
    "the same in a call's arguments": lambda: (CHAT, said(call(f'{{"a": [{"[]," * 10**7}[]]}}'))),
    "n of ten million": lambda: (TEXT, prompt(n=10**7)),
    "1,024 choices of 200,000 tokens": lambda: (TEXT, prompt(prompt=[5] * 200_000, n=1024)),
    "1,024 choices with log-probabilities": lambda: (
        TEXT,
        prompt(n=1024, max_tokens=8000, logprobs=20),
    ),
    "100,000 messages": lambda: (CHAT, said(*[{"role": "user", "content": "a"}] * 100_000)),
    "a million stop strings": lambda: (TEXT, prompt(stop=["a"] * 10**6)),
    "a NaN": lambda: (TEXT, prompt(temperature=float("nan"))),
    "a token id out of range": lambda: (TEXT, prompt(prompt=[10**9])),
    "a broken regex": lambda: (TEXT, prompt(guided_regex="a(")),
    "a broken schema": lambda: (TEXT, prompt(guided_json={"type": 5})),
    "a 20 MB schema": lambda: (TEXT, prompt(guided_json={"description": "a" * 20_000_000})),
}


class Neighbour:
    """Keeps a stream going, and notes the longest wait for its next chunk."""

    def __init__(self, server):
        self.longest_gap = 0.0
        self._server = server
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        body = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "stream": True}
        last = time.monotonic()
        with contextlib.suppress(Exception):  # it ends with the server
            while True:
                with self._server.http.stream("POST", TEXT, json=body) as response:
                    for _ in response.iter_raw():
                        now = time.monotonic()
                        self.longest_gap, last = max(self.longest_gap, now - last), now


def pieces(body):
    """Given all at once, httpx would copy the rest after each write, and stall the neighbour."""
    return (body[start : start + (1 << 18)] for start in range(0, len(body), 1 << 18))


def megabytes(pid, name):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) / 1000


@contextlib.contextmanager
def measured(name, server, neighbour):
    time.sleep(0.5)  # making a large body holds up the neighbour's thread
    pid = server.process.pid
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # forget the peak so far
    before, busy = megabytes(pid, "VmRSS"), sum(psutil.Process(pid).cpu_times()[:2])
    began, neighbour.longest_gap, result = time.monotonic(), 0.0, {"status": ""}
    yield result
    result["seconds"] = time.monotonic() - began
    busy = sum(psutil.Process(pid).cpu_times()[:2]) - busy
    time.sleep(0.2)
    peak, after = (megabytes(pid, figure) - before for figure in ("VmHWM", "VmRSS"))
    print(
        f"| {name} | {result['status']} | {result['seconds']:.2f} | {busy:.2f} | {peak:.0f} "
        f"| {after:.0f} | {neighbour.longest_gap:.2f} |"
    )


def stall(server, neighbour, name, start):
    with contextlib.ExitStack() as stack, measured(name, server, neighbour):
        for _ in range(STALLED_CLIENTS):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 10))
            client.sendall(start)
        time.sleep(5)


def main():
    misses = []
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(Path(folder))
        with serving(model, "--load-format", "dummy", "--dtype", "float32") as server:
            server.http.post(TEXT, content=prompt(guided_regex="a")).raise_for_status()
            neighbour = Neighbour(server)
            print("| Request | Status | Seconds | CPU seconds | Peak MB | Kept MB | Longest gap |")
            print("|---|---|---|---|---|---|---|")
            for name, case in CASES.items():
                route, body = case()
                length = {} if "chunks" in name else {"content-length": str(len(body))}
                with measured(name, server, neighbour) as result:
                    response = server.http.post(route, content=pieces(body), headers=length)
                    result["status"] = response.status_code
                if result["status"] // 100 != 4 or result["seconds"] > GOAL_SECONDS:
                    misses.append(name)
            body = prompt(max_tokens=100_000, ignore_eos=True, stream=True)
            whole = f"POST {TEXT} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
            stall(server, neighbour, f"{STALLED_CLIENTS} clients that stop sending", whole[:-1])
            stall(server, neighbour, f"{STALLED_CLIENTS} clients that never read", whole)
            huge = f"POST {TEXT} HTTP/1.1\r\nContent-Length: {64 << 20}\r\n\r\n".encode()
            stall(server, neighbour, f"{STALLED_CLIENTS} unfinished bodies", huge + bytes(63 << 20))
    if misses:
        sys.exit(f"Not refused within {GOAL_SECONDS:g} s: {', '.join(misses)}.")


if __name__ == "__main__":
    main()
