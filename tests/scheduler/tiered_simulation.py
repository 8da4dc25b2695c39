"""A simulation whose transfers take any time, and may fail."""

import random
from collections import defaultdict, deque

from inspan.core.protocol.pools import State
from inspan.core.protocol.tiers import Transferred
from inspan.scheduler.ledger import Ledger, ledger_bytes
from tests.scheduler.simulation import Simulation


class Machine:
    """What outlives a scheduler: the ledgers, and the pages on the host and the disk."""

    def __init__(self, capacity, *arguments, seed=0, failures=0.0):
        self.capacity, self.arguments, self.failures = capacity, arguments, failures
        self.random = random.Random(seed)
        self.host, self.disk, self.ledgers = {}, {}, []
        self.moved = defaultdict(int)  # pages, by way
        self._last = None

    def start(self, loses=(), distrusts_from=0):
        """The one before is killed as it stands. `loses` may name the device and the host."""
        sizes = [pool.size for pool in self.capacity.pools]
        fresh = [bytearray(ledger_bytes(size)) for size in (*sizes, *self.capacity.tiers.host)]
        places = ["device"] * len(sizes) + ["host"] * len(sizes)
        kept = zip(self.ledgers or fresh, fresh, places, strict=True)
        self.ledgers = [new if place in loses else old for old, new, place in kept]
        simulation = TieredSimulation(self)
        simulation.scheduler.inherit(list(map(Ledger, self.ledgers)), distrusts_from)
        if self._last:
            simulation.take_over(self._last)
        if "device" in loses:
            simulation._worker._pages.clear()
        if "host" in loses:
            self.host.clear()
        self._last = simulation
        return simulation


class TieredSimulation(Simulation):
    """A transfer moves one page at a time, and until then its target holds rubbish."""

    def __init__(self, machine):
        super().__init__(machine.capacity, *machine.arguments)
        self.is_disk_hung = False
        self._machine = machine
        self._lanes = {"bus": deque(), "disk": deque()}

    @property
    def is_busy(self):
        return bool(self._in_flight or self._lanes["bus"] or self._is_disk_awaited)

    @property
    def _is_disk_awaited(self):
        return self._lanes["disk"] and (not self.is_disk_hung or self._open)

    def launch(self):
        """The engine sends transfers after the plans, and only then could it go to sleep."""
        self._lanes["bus"].append(None)
        super().launch()
        self._lanes["bus"].pop()
        self._send()
        assert self.is_busy or not self._open, "the engine would sleep on an open request"

    def collect(self):
        """Of a step and the lanes, some go on."""
        chance = self._machine.random.random
        self.now += 0.5 * self.is_disk_hung
        for name, lane in self._lanes.items():
            while lane and chance() < 0.7 and not (name == "disk" and self.is_disk_hung):
                if (answer := next(lane[0])) is not None:
                    lane.popleft()
                    self.scheduler.tiers.complete(answer)
        if chance() < 0.7:
            super().collect()

    def sleep(self):
        while self._in_flight:
            super().collect()
        self.scheduler.wind_down()
        self._send()
        while self._lanes["bus"]:
            self.collect()
            self._send()

    def drain(self):
        super().drain()
        tiers = self.scheduler.tiers
        for tier in filter(None, [tiers.host, tiers.disk]) if not self._lanes["disk"] else ():
            assert [pool.used for pool in tier.pools] == list(map(len, tier._unusable))

    def _send(self):
        for transfer in self.scheduler.take_transfers():
            self._worker.make_copies(transfer.copies)
            self._spoil_targets(transfer)
            lane = "bus" if transfer.way in ("save", "load") else "disk"
            self._lanes[lane].append(self._carry_out(transfer))

    def _places(self, pool, page):
        is_state = isinstance(self._capacity.pools[pool].keeps, State)
        return [(pool, page, at) for at in range(1 if is_state else self._capacity.page_size)]

    def _spoil_targets(self, transfer):
        pool, machine = transfer.pool, self._machine
        for upper, lower in zip(transfer.upper, transfer.lower, strict=True):
            if transfer.way == "load":
                self._worker._pages.update(dict.fromkeys(self._places(pool, upper), "rubbish"))
            elif transfer.way == "write":
                assert lower < self._capacity.tiers.disk[pool]
            else:
                page = lower if transfer.way == "save" else upper
                assert page < self._capacity.tiers.host[pool]
                machine.host[pool, page] = ["rubbish"] * self._capacity.page_size

    def _carry_out(self, transfer):
        pool, machine, device = transfer.pool, self._machine, self._worker._pages
        answer, names = Transferred(transfer.number), iter(transfer.names)
        if transfer.way == "list":
            for (own, page), (name, date, _) in list(machine.disk.items()):
                if own == pool and 0 < transfer.date <= date:
                    del machine.disk[own, page]
                elif own == pool:
                    answer.listed.append((page, name, date))
        for upper, lower in zip(transfer.upper, transfer.lower, strict=True):
            name, places = next(names, None), self._places(pool, upper)
            if machine.random.random() < machine.failures:
                answer.failed.append(lower)
                continue
            machine.moved[transfer.way] += 1
            if transfer.way == "save":
                machine.host[pool, lower] = [device.get(place) for place in places]
            elif transfer.way == "load":
                device.update(zip(places, machine.host[pool, lower], strict=False))
            elif transfer.way == "write":
                machine.disk[pool, lower] = name, transfer.date, machine.host[pool, upper]
            else:
                assert machine.disk[pool, lower][0] == name
                machine.host[pool, upper] = machine.disk[pool, lower][2]
            yield None
        yield answer
