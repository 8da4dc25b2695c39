"""One step on the device: a forward pass, then sampling."""

import numpy as np
import torch
from torch import Tensor

from inspan.core.spec import ModelSpec
from inspan.core.step import StepPlan
from inspan.kernels.paged_cache import LayerCache, Rows
from inspan.model.batch import Batch
from inspan.model.decoder import Decoder
from inspan.worker.batching import Batcher
from inspan.worker.device import Device
from inspan.worker.graphs import DecodeGraphs
from inspan.worker.sampler import PendingResult, Sampler


class Runner:
    def __init__(
        self,
        spec: ModelSpec,
        decoder: Decoder,
        device: Device,
        slots: int,
        length: int,
        page_size: int,
    ) -> None:
        self._spec = spec
        self._decoder = decoder
        self._device = device
        self._page_size = page_size
        self._batcher = Batcher(device, spec.layers[0].mixer, slots, length, page_size)
        self._sampler = Sampler(device, slots, spec.vocab_size, self._batcher.last_tokens)
        self._logits = torch.empty(slots, spec.vocab_size, dtype=torch.float32, device=device.place)
        self._caches: list[LayerCache] = []
        self.graphs = DecodeGraphs()

    def allocate_cache(self, pages: int) -> None:
        """Left unwritten, so that on a CPU the memory is taken only as pages fill."""
        self._caches = []
        for layer in self._spec.layers:
            shape = (pages, layer.mixer.kv_heads, self._page_size, layer.mixer.head_size)
            keys = torch.empty(shape, dtype=self._device.dtype, device=self._device.place)
            self._caches.append(LayerCache(keys, torch.empty_like(keys)))

    def rehearse(self, plan: StepPlan) -> None:
        """Call the kernels of a step without depending on what they make, to compile them."""
        rows = self._batcher.record(plan)
        self._forward(self._batcher.batch(rows, self._batcher.pack(rows).upload()[1]))
        self._sampler.rehearse(self._logits)

    def capture(self, size: int) -> None:
        no_rows = Rows(*np.zeros((3, 0), np.int32))
        inputs, uploaded = self._batcher.pack(no_rows, padded_rows=size).upload()
        batch = self._batcher.batch(no_rows, uploaded)
        self.graphs.capture(size, inputs, lambda: self._forward(batch))

    def launch(self, plan: StepPlan) -> PendingResult:
        """Queue the step. On a GPU this returns long before the step ends."""
        rows = self._batcher.record(plan)
        for admission in plan.admissions:
            self._sampler.admit(admission)
        count = len(plan.slots)
        size = self.graphs.size_for(count) if rows.decoding == count else None
        if size:
            self.graphs.replay(size, self._batcher.pack(rows, padded_rows=size))
        else:
            self._forward(self._batcher.batch(rows, self._batcher.pack(rows).upload()[1]))
        return self._sampler.sample(self._logits[:count], rows, self._batcher.reaches_end(rows))

    def _forward(self, batch: Batch) -> Tensor:
        logits = self._decoder(batch, self._caches)
        return self._logits[: len(logits)].copy_(logits)
