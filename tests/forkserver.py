"""Starts workers as forks of one process that has imported torch, which saves 2.5 s of CPU each.

It stands in for `Popen` in `inspan.core.ipc.process`, in the tests' process and in the servers and
engines that it starts. A fork runs the real command, with the files, variables, folder and cores
that it would have had. Its parent is a go-between, which reports how it ended and lives as long as
the process that asked for it. A start that a fork could not imitate is left to `Popen`.

Servers and engines load this file by its path, so it imports nothing else of the tests.
"""

import atexit
import contextlib
import functools
import gc
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
import types
from pathlib import Path

from inspan.core.ipc import process

FORKED_MODULES = ("inspan.worker", "tests.transport.member")
# Variables that take effect as Python starts or as torch and Triton are imported.
EARLY_VARIABLES = ("LD_", "PYTHON", "OMP_", "GOMP_", "MKL_", "TORCH_", "PYTORCH_", "TRITON_")
_MESSAGE_BYTES = 1 << 20
_MOST_FILES = 200
_ANSWER_SECONDS = 120
_is_on = True
_first_environment = {}  # from before any test has changed it


@contextlib.contextmanager
def unaided():
    """Servers and engines that start inside start their workers as they do for users."""
    global _is_on
    was_on, _is_on = _is_on, False
    try:
        yield
    finally:
        _is_on = was_on


def install(folder=None):
    """`folder` is that of a running fork server. Without it, one starts when it is first needed."""
    _first_environment.update(os.environ)

    def popen(command, **options):
        *python, code, module = command
        if _is_on and module.startswith(FORKED_MODULES):
            return _fork(folder or _running(), command, options)
        if _is_on and module == "inspan.engine":
            code = code.replace("runpy.run_module", _hook(folder) + "runpy.run_module")
        return subprocess.Popen([*python, code, module], **options)

    process.subprocess = types.SimpleNamespace(**vars(subprocess) | {"Popen": popen})


def inspan_command():
    """`python -m inspan`, with its workers forked."""
    if not (_is_on and _first_environment):
        return [sys.executable, "-m", "inspan"]
    run = "runpy.run_module('inspan', run_name='__main__', alter_sys=True)"
    return [sys.executable, "-c", f"import runpy; {_hook(None)}{run}"]


def forks_of(pid):
    """The pids that would be its children, had they not been forked."""
    if not _running.cache_info().currsize:
        return []
    return [int(file.suffix[1:]) for file in Path(_running()).glob(f"{pid}.*")]


def _hook(folder):
    return f"runpy.run_path({__file__!r})['install']({folder or _running()!r}); "


@functools.cache
def _running():
    folder = tempfile.mkdtemp(prefix="forks-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    code = f"import runpy, sys; sys.path[:] = {sys.path!r}; runpy.run_path({__file__!r})['serve']()"
    server = subprocess.Popen(
        [sys.executable, "-c", code],
        stdin=subprocess.PIPE,  # which closes when this process ends, however it does
        stdout=subprocess.PIPE,
        cwd=folder,
        env=_first_environment,
        start_new_session=True,
    )
    atexit.register(server.communicate)
    assert server.stdout.readline() == b"ready\n", "the fork server did not start"
    return folder


def _fork(folder, command, options):
    files = [options["stdin"], options["stdout"], options["stderr"], *options["pass_fds"]]
    request = {
        "command": command,
        "numbers": [0, 1, 2, *options["pass_fds"]],
        "env": options["env"],
        "cwd": os.getcwd(),
        "cores": list(os.sched_getaffinity(0)),
        "parent": os.getpid(),
    }
    line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    line.settimeout(_ANSWER_SECONDS)
    line.connect(f"{folder}/socket")
    socket.send_fds(line, [json.dumps(request).encode()], files)
    if pid := int(line.recv(32)):
        return Fork(pid, line)
    line.close()
    return subprocess.Popen(command, **options)


class Fork:
    """As much of `Popen` as Inspan uses."""

    def __init__(self, pid, line):
        self.pid, self.returncode, self._line = pid, None, line

    def send_signal(self, number):
        if self.returncode is None:  # until then the go-between keeps the pid from being reused
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def wait(self, timeout):
        if self.returncode is None:
            self._line.settimeout(timeout)
            try:
                self.returncode = int(self._line.recv(32))
            except (TimeoutError, BlockingIOError):
                raise subprocess.TimeoutExpired(str(self.pid), timeout) from None
            with self._line:
                self._line.settimeout(_ANSWER_SECONDS)
                self._line.shutdown(socket.SHUT_WR)
                self._line.recv(1)  # ends when it has been reaped
        return self.returncode


def serve():
    _first_environment.update(os.environ)
    import inspan.worker.loop  # noqa: F401

    if os.environ.get("TRITON_INTERPRET") == "1":  # with a GPU it might open the driver
        import torch._dynamo  # noqa: F401 (towers and transformers import it, in 1.3 s)

    gc.freeze()
    signal.signal(signal.SIGCHLD, _reap)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind("socket")
    listener.listen(128)
    print("ready", flush=True)
    while 0 not in select.select([0, listener], [], [])[0]:
        with listener.accept()[0] as line:
            if os.fork() == 0:
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _exit_after(_go_between, line)
    os._exit(0)


def _reap(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _exit_after(work, *arguments):
    status = 0
    try:
        work(*arguments)
    except SystemExit as exit:
        status = exit.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status if isinstance(status, int) else 1)


def _go_between(line):
    message, files, *_ = socket.recv_fds(line, _MESSAGE_BYTES, _MOST_FILES)
    request = types.SimpleNamespace(**json.loads(message))
    if _early(request.env) != _early(_first_environment):
        line.send(b"0")
        return
    if (pid := os.fork()) == 0:
        line.close()
        _exit_after(_become, request, files)
    for file in files:
        os.close(file)
    record = Path(f"{request.parent}.{pid}")
    record.touch()

    def end_with_the_asker():
        with contextlib.suppress(OSError):
            line.recv(1)
            record.unlink()
            os.waitpid(pid, os.WNOHANG)
        os._exit(0)

    watcher = threading.Thread(target=end_with_the_asker)
    watcher.start()
    with contextlib.suppress(OSError):
        line.send(b"%d" % pid)
        end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        line.send(b"%d" % (end.si_status if end.si_code == os.CLD_EXITED else -end.si_status))
    watcher.join()


def _early(env):
    """A folder named `sabotage` holds only a sitecustomize.py, which a fork can run itself."""
    early = {name: value for name, value in env.items() if name.startswith(EARLY_VARIABLES)}
    return early | {"PYTHONPATH": [path for path in _python_path(env) if path.name != "sabotage"]}


def _python_path(env):
    return [Path(path) for path in env.get("PYTHONPATH", "").split(os.pathsep) if path]


def _become(request, files):
    os.setsid()
    os.chdir(request.cwd)
    os.sched_setaffinity(0, request.cores)
    os.environ.clear()
    os.environ.update(request.env)
    # By way of higher numbers, since a file may have arrived under the number that another needs.
    aside = max(*files, *request.numbers) + 1
    for place, file in enumerate(files, aside):
        os.dup2(file, place)
        os.close(file)
    for place, number in enumerate(request.numbers, aside):
        os.dup2(place, number)
        os.close(place)

    *_, code, module = sys.orig_argv = request.command
    sys.argv = ["-c", module]
    for folder in _python_path(request.env)[:1]:
        if folder.name == "sabotage":  # which may wait for Inspan's modules to be imported
            for name in [name for name in sys.modules if name.partition(".")[0] == "inspan"]:
                del sys.modules[name]
            sys.path.insert(0, str(folder))
            sys.modules.pop("sitecustomize", None)
            __import__("sitecustomize")
    sys.modules.pop(module, None)
    exec(code, {"__name__": "__main__"})
