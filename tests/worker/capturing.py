"""Graphs on a GPU, and their likeness in Triton's interpreter."""

import contextlib
from types import SimpleNamespace

import torch

from inspan.worker.step import graphs
from tests.kernels.support import HAS_GPU


@contextlib.contextmanager
def able_to_capture(monkeypatch):
    """Yields what to launch steps under, which on a GPU fails if one waits for the device."""
    if HAS_GPU:
        with torch.cuda.stream(torch.cuda.Stream()):
            yield _refusing_to_wait
    else:
        _pretend_to_capture(monkeypatch)
        yield contextlib.nullcontext


@contextlib.contextmanager
def _refusing_to_wait():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _pretend_to_capture(monkeypatch):
    """Triton's kernels read only tensors, so calling them again is a replay."""

    def capture(self, bucket, empty, run):
        inputs, step = empty.upload()
        outputs = run(step)

        def replay():
            outputs[:] = run(step)

        graph = graphs._Graph(SimpleNamespace(replay=replay), inputs, step, outputs)
        self._graphs = dict(sorted({**self._graphs, bucket: graph}.items()))

    monkeypatch.setattr(graphs.Graphs, "capture", capture)
