"""The scheduler's cost per step, which should not grow with the queue. Needs no model.

python benchmarks/scheduler.py
"""

import random
import statistics
import time

from msgspec.structs import replace

from inspan.core.protocol.pools import Capacity, Full, Pool
from inspan.core.protocol.request import Request, Sampling
from inspan.core.protocol.step import StepPlan, StepResult
from inspan.core.protocol.tiers import Tiers, Transferred
from inspan.scheduler.scheduler import Scheduler

RUNNING = 256
HOST = Tiers("", page_bytes=(2 << 20,), host=(16_384,))
CASES = (100, None), (10_000, None), (100, HOST)  # the queue's length, and the tiers
PROMPT_LENGTH = 128
MOST_NEW_TOKENS = 512
WARM_UP_STEPS = 600  # until requests end and begin at a steady rate
TIMED_STEPS = 2000
CAPACITY = Capacity(
    max_model_len=PROMPT_LENGTH + MOST_NEW_TOKENS,
    max_num_seqs=RUNNING,
    max_num_batched_tokens=8192,
    page_size=16,
    pools=(Pool(Full(), 16_384),),
)


def step_microseconds(waiting: int, tiers: Tiers | None) -> list[float]:
    """Each step is a `plan` and a `complete`, with one more step in flight as in the engine."""
    generator = random.Random(0)
    scheduler = Scheduler(replace(CAPACITY, tiers=tiers))
    added = 0
    previous: StepPlan | None = None
    costs = []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        occupancy = scheduler.occupancy
        for _ in range(RUNNING + waiting - occupancy.running - occupancy.waiting):
            prompt = generator.choices(range(32_000), k=PROMPT_LENGTH)
            new_tokens = generator.randint(1, MOST_NEW_TOKENS)
            scheduler.add(Request(added, prompt, new_tokens, Sampling()))
            added += 1
        result = result_of(previous) if previous else None
        start = time.perf_counter()
        previous = scheduler.plan()
        if result:
            scheduler.complete(result)
        if scheduler.tiers:
            for transfer in scheduler.take_transfers():
                scheduler.tiers.complete(Transferred(transfer.number))
        costs.append((time.perf_counter() - start) * 1e6)
    return costs[WARM_UP_STEPS:]


def result_of(plan: StepPlan) -> StepResult:
    rows = zip(plan.starts, plan.counts, strict=True)
    return StepResult([[7] if start + count >= PROMPT_LENGTH else [] for start, count in rows])


def main() -> None:
    print(f"{'running':>8} {'waiting':>8} {'evicts to':>10} {'median µs':>10} {'p99 µs':>8}")
    for waiting, tiers in CASES:
        costs, place = step_microseconds(waiting, tiers), "the host" if tiers else "nowhere"
        median, p99 = statistics.median(costs), statistics.quantiles(costs, n=100)[98]
        print(f"{RUNNING:>8} {waiting:>8,} {place:>10} {median:>10.0f} {p99:>8.0f}")


if __name__ == "__main__":
    main()
