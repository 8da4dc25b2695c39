"""Joining the Ray cluster that this machine belongs to. Inspan never starts one."""

import importlib.util
import logging
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

import psutil

from inspan.core.deadline import Deadline
from inspan.core.errors import Cause, InspanError, bad_setting

Result = TypeVar("Result")
_ATTACH_SECONDS = 45.0
_HEAD_SECONDS = 15.0
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")
_HEAD_FLAG = "--gcs-address="
_JOIN = (
    "Run `ray start --head` on one machine and `ray start --address=HEAD:6379` on the others, "
    "then start Inspan on any of them."
)


def attach() -> None:
    """Does nothing the second time."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return
    if importlib.util.find_spec("ray") is None:
        raise InspanError(
            Cause.MISSING_MODULE,
            "Running on several machines needs Ray, which is not installed.",
            "Install the extra `inspan[ray]` on every machine: `pip install '.[ray]'` in a clone.",
        )
    address = _head_address()
    _prepare_environment()
    import ray

    def join() -> None:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)

    try:
        ask_head(join, _ATTACH_SECONDS)
    except InspanError:
        raise
    except Exception as error:  # a wrong token, another version of Ray or Python, no head
        is_skew = "version mismatch" in str(error).lower()
        raise InspanError(
            Cause.VERSION_SKEW if is_skew else Cause.PEER_UNREACHABLE,
            f"Joining the Ray cluster at {address} failed: {error}",
            "Check RAY_ADDRESS and `ray status`, from the environment in which Ray was started.",
        ) from None


def ask_head(
    call: Callable[[], Result],
    seconds: float = _HEAD_SECONDS,
    undo: Callable[[Result], object] = lambda _: None,
) -> Result:
    """Put a deadline on one of Ray's calls that have none. `undo` gets a result that comes late."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    deadline = Deadline("Ray's head to answer", seconds)
    if not wait([outcome], deadline.remaining).done:
        outcome.add_done_callback(lambda late: late.exception() or undo(late.result()))
        raise InspanError(
            Cause.PEER_UNREACHABLE,
            f"Inspan {deadline}.",
            "Check RAY_ADDRESS, `ray status` and the network to the head.",
        )
    return outcome.result()


def _head_address() -> str:
    asked = os.environ.get("RAY_ADDRESS") or "auto"
    host, _, port = asked.rpartition(":")
    # Ray would start a cluster for "local", and "ray://" is for programs outside the cluster.
    if asked != "auto" and ("://" in asked or not (host and port.isdigit())):
        raise bad_setting(
            f"RAY_ADDRESS cannot be {asked!r}.",
            "Give the head's HOST:PORT, or unset it to use the cluster that runs on this machine.",
        )
    heads = _heads_of_local_nodes()
    if not heads:  # Ray itself would wait a minute for one
        raise InspanError(Cause.PEER_UNREACHABLE, "Ray is not running on this machine.", _JOIN)
    if host not in _LOOPBACK_HOSTS:
        return asked
    # Ray would replace a loopback address with the source of its route to a public DNS server.
    for head in heads:
        if head.endswith(f":{port}"):
            return head
    raise InspanError(
        Cause.PEER_UNREACHABLE,
        f"RAY_ADDRESS is {asked}, but this machine belongs to the cluster at {heads[0]}.",
        "Correct RAY_ADDRESS, or unset it.",
    )


def _heads_of_local_nodes() -> list[str]:
    return [
        argument.removeprefix(_HEAD_FLAG)
        for process in psutil.process_iter(["name", "cmdline"])
        if process.info["name"] == "raylet"
        for argument in process.info["cmdline"] or ()
        if argument.startswith(_HEAD_FLAG)
    ]


def _prepare_environment() -> None:
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a call without a cluster would start one
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"  # it reports SIGTERM as a crash
    # Under `uv run`, Ray would copy the working folder to every node and install it there.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    if "ROCR_VISIBLE_DEVICES" in os.environ:  # Ray raises if it finds this one alone
        count = len(os.environ["ROCR_VISIBLE_DEVICES"].split(","))
        os.environ.setdefault("HIP_VISIBLE_DEVICES", ",".join(map(str, range(count))))
