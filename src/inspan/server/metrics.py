"""`/metrics`, under vLLM's names and labels so that its dashboards and autoscalers work."""

import itertools
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from inspan.core.errors import Cause
from inspan.core.protocol.messages import Occupancy
from inspan.front.model.adapters import Adapters
from inspan.front.replicas.replica import Replica
from inspan.front.replicas.statistics import Histogram, Tally
from inspan.front.residency.resident import Resident
from inspan.server.endpoint import Route
from inspan.server.exchange import Exchange
from inspan.server.service import Service

_CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
_STALLS = (Cause.WORKER_STALLED, Cause.COLLECTIVE_LIBRARY_BUG)


class _Snapshot(Collector):
    """Every figure as it is now. A sample gets `labels` as they are when it is added."""

    def __init__(self) -> None:
        self.labels: dict[str, str] = {}
        self._families: dict[str, Metric] = {}

    def collect(self) -> Iterator[Metric]:
        return iter(self._families.values())

    def gauge(self, name: str, meaning: str, value: float, **labels: str) -> None:
        self._family(name, meaning, "gauge").add_sample(name, self.labels | labels, value)

    def counter(self, name: str, meaning: str, value: float, **labels: str) -> None:
        family = self._family(name, meaning, "counter")
        family.add_sample(f"{name}_total", self.labels | labels, value)

    def histogram(self, name: str, meaning: str, values: Histogram) -> None:
        add = self._family(name, meaning, "histogram").add_sample
        bounds = [*map(floatToGoString, values.bounds), "+Inf"]
        for bound, count in zip(bounds, itertools.accumulate(values.counts), strict=True):
            add(f"{name}_bucket", self.labels | {"le": bound}, count)
        add(f"{name}_count", self.labels, sum(values.counts))
        add(f"{name}_sum", self.labels, values.total)

    def _family(self, name: str, meaning: str, kind: str) -> Metric:
        return self._families.setdefault(name, Metric(name, meaning, kind))


async def metrics(service: Service, exchange: Exchange) -> None:
    """Counts and timings in Prometheus's text format."""
    snapshot = _Snapshot()
    for one in service.catalog.services:
        _add_model(snapshot, one)
    registry = CollectorRegistry()
    registry.register(snapshot)
    ProcessCollector(registry=registry)
    await exchange.send_bytes(generate_latest(registry), _CONTENT_TYPE)


def _add_model(snapshot: _Snapshot, service: Service) -> None:
    front = service.front
    snapshot.labels = {"model_name": service.model_name}
    _add_residency(snapshot, service.resident)
    snapshot.gauge("inspan:open_requests", "Choices that have not ended.", front.open_requests)
    model = getattr(front, "model", None)  # absent until it has been found
    if model and model.adapters:
        _add_adapters(snapshot, model.adapters, front.dispatcher.adapters_in_use())
    replicas = {replica.index: replica for replica in front.replicas}
    for index in sorted({*replicas, *front.dispatcher.tallies}):  # a removed one keeps its counts
        snapshot.labels = {"model_name": service.model_name, "engine": str(index)}
        if index in replicas:
            _add_state(snapshot, replicas[index], front.settings.enable_prefix_caching)
        _add_counts(snapshot, front.dispatcher.tallies[index], front.settings.enable_prefix_caching)
        if model:
            _add_drafts(snapshot, front.dispatcher.tallies[index], model.speculation.drafts)
        _add_tiers(snapshot, front.dispatcher.tallies[index], index in replicas)
        _add_histograms(snapshot, front.dispatcher.tallies[index])


def _add_adapters(snapshot: _Snapshot, adapters: Adapters, in_use: set[tuple[bytes, bool]]) -> None:
    running, waiting = (
        ",".join(n for n, one in adapters.by_name.items() if (one.adapter.digest, begun) in in_use)
        for begun in (True, False)
    )
    snapshot.gauge(
        "vllm:lora_requests_info",
        "The adapters of open requests. Routers take the sample with the latest time.",
        time.time(),
        max_lora=str(adapters.spec.slots),
        running_lora_adapters=running,
        waiting_lora_adapters=waiting,
    )


def _add_residency(snapshot: _Snapshot, resident: Resident) -> None:
    gauge, counter = snapshot.gauge, snapshot.counter
    held = len(resident.front.dispatcher.deferred)
    gauge("inspan:held_requests", "Choices that wait for their model to be loaded.", held)
    gauge("inspan:model_failed", "1 from its failure until it is loaded.", bool(resident.fault))
    counter("inspan:model_loads", "Times that the model was loaded.", resident.loads)
    counter("inspan:model_load_seconds", "The time that those took.", resident.load_seconds)
    level = 0 if resident.is_loaded else resident.sleep_level
    for at, name in enumerate(("awake", "weights_offloaded", "discard_all")):
        meaning = "1 for the state that the model is in."
        gauge("vllm:engine_sleep_state", meaning, at == level, engine="0", sleep_state=name)


def _add_state(snapshot: _Snapshot, replica: Replica, reuses_prefixes: bool) -> None:
    gauge, ready, is_ready = snapshot.gauge, replica.ready, replica.state == "ready"
    now = replica.occupancy if is_ready else Occupancy()
    gauge("vllm:num_requests_running", "Choices that are being computed.", now.running)
    gauge("vllm:num_requests_waiting", "Choices that wait for room.", now.waiting)
    gauge("vllm:num_requests_waiting_by_reason", "The same.", now.waiting, reason="capacity")
    used = replica.cache_share
    gauge("vllm:kv_cache_usage_perc", "The share of the cache in use, from 0 to 1.", used)
    gauge("inspan:replica_ready", "1 unless it is starting, recovering or failed.", is_ready)
    if ready:
        gauge("inspan:transport_info", "What joins the ranks.", 1, transport=ready.transport)
        gauge(
            "vllm:cache_config_info",
            "The cache's size.",
            1,
            block_size=str(ready.capacity.page_size),
            num_gpu_blocks=str(ready.capacity.pages),
            enable_prefix_caching=str(reuses_prefixes),
        )


def _add_counts(snapshot: _Snapshot, tally: Tally, reuses_prefixes: bool) -> None:
    counter, prompt, cached = snapshot.counter, tally.prompt_tokens, tally.cached_tokens
    counter("vllm:prompt_tokens", "Tokens in prompts.", prompt)
    counter("vllm:prompt_tokens_cached", "Those that came from the cache.", cached)
    for source, count in {"local_compute": prompt - cached, "local_cache_hit": cached}.items():
        counter("vllm:prompt_tokens_by_source", "Tokens in prompts.", count, source=source)
    counter("vllm:prefix_cache_queries", "Tokens looked up.", prompt if reuses_prefixes else 0)
    counter("vllm:prefix_cache_hits", "Tokens found in the cache.", cached)
    counter("vllm:generation_tokens", "Tokens made.", tally.output_tokens)
    counter("vllm:num_preemptions", "Times that a choice was started again.", tally.preemptions)
    counter("vllm:corrupted_requests", "Choices whose logits were not numbers.", tally.corrupted)
    for reason, count in tally.endings.items():
        counter("vllm:request_success", "Choices that ended.", count, finished_reason=reason)
    found, needed = tally.expert_hits, tally.expert_hits + tally.expert_misses
    counter("inspan:expert_cache_queries", "Offloaded experts that steps needed.", needed)
    counter("inspan:expert_cache_hits", "Those that were on the card.", found)
    counter("inspan:restarts", "Breakdowns of the replica.", tally.incidents.total())
    stalls = sum(tally.incidents[cause.value] for cause in _STALLS)
    counter("inspan:stalls", "Those in which a worker or a collective hung.", stalls)
    for cause, count in tally.incidents.items():
        counter("inspan:incidents", "Breakdowns by their cause id.", count, cause=cause)


def _add_tiers(snapshot: _Snapshot, tally: Tally, is_loaded: bool) -> None:
    for tier, size in tally.tier_bytes.items():
        if is_loaded:
            snapshot.gauge("inspan:kv_tier_bytes", "Pages that a tier holds.", size, tier=tier)
        for way in ("save", "load") if tier == "host" else ("write", "read"):
            moved, failed = tally.moved_bytes[way], tally.failed_bytes[way]
            snapshot.counter("inspan:kv_tier_moved_bytes", "Pages that moved.", moved, way=way)
            snapshot.counter("inspan:kv_tier_failed_bytes", "Those that did not.", failed, way=way)


def _add_drafts(snapshot: _Snapshot, tally: Tally, most: int) -> None:
    def counter(name: str, meaning: str, value: int, **labels: str) -> None:
        snapshot.counter(f"vllm:spec_decode_num_{name}", meaning, value, **labels)

    checked, kept = (
        [sum(n for pair, n in tally.drafts.items() if pair[side] > at) for at in range(most)]
        for side in (0, 1)
    )
    counter("drafts", "Times that a step checked drafts for a choice.", tally.drafts.total())
    counter("draft_tokens", "Tokens drafted.", sum(checked))
    for name, counts in {"verified": checked, "accepted": kept}.items():
        counter(f"{name}_tokens", f"Drafted tokens that were {name}.", sum(counts))
        for at, count in enumerate(counts):
            counter(f"{name}_tokens_per_pos", "The same, by position.", count, position=str(at))


def _add_histograms(snapshot: _Snapshot, tally: Tally) -> None:
    for name, meaning, values in (
        ("time_to_first_token_seconds", "From arrival to a first token", tally.first_token_seconds),
        ("inter_token_latency_seconds", "Between two steps' tokens", tally.gap_seconds),
        ("request_time_per_output_token_seconds", "A choice's mean gap", tally.mean_gap_seconds),
        ("e2e_request_latency_seconds", "From arrival to the last token", tally.whole_seconds),
        ("request_queue_time_seconds", "From arrival to the first step", tally.queue_seconds),
        ("request_inference_time_seconds", "From the first step on", tally.running_seconds),
        ("request_prefill_time_seconds", "From the first step to a token", tally.prefill_seconds),
        ("request_decode_time_seconds", "From the first token to the last", tally.decode_seconds),
        ("request_prompt_tokens", "A choice's prompt", tally.prompt_lengths),
        ("request_prefill_kv_computed_tokens", "Its uncached part", tally.computed_lengths),
        ("request_generation_tokens", "A choice's output", tally.output_lengths),
        ("request_max_num_generation_tokens", "A prompt's longest output", tally.longest_outputs),
        ("request_params_max_tokens", "A choice's limit", tally.token_limits),
        ("request_params_n", "A prompt's choices", tally.choices),
        ("request_num_preemptions", "A choice's extra starts", tally.request_preemptions),
        ("iteration_tokens_total", "Tokens computed in a step", tally.step_tokens),
    ):
        snapshot.histogram(f"vllm:{name}", f"{meaning}.", values)


ROUTES = [Route("GET", "/metrics", metrics)]
