"""A stand-in for the engine, on a test host, which a test works by remote control."""

import json
import os
import subprocess
import sys
import tempfile
import time

import msgspec

from inspan.core.errors import InspanError
from inspan.core.ipc.channel import wait
from inspan.core.settings import Settings
from inspan.engine.cluster import nodes
from inspan.engine.launcher import open_launcher
from inspan.engine.rank_group import RankGroup, RankLost
from tests.cluster.member import DeviceTaken, Findings


class Puppet:
    """Has the methods of `StandIn`."""

    def __init__(self, host, env):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `close`)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = host.python("-m", __name__, env=env, text=True, bufsize=1, **pipes)

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 20, 0).decode()

    def __getattr__(self, method):
        def call(*arguments, **options):
            self.begin(method, *arguments, **options)
            return self.finish()

        return call

    def begin(self, method, *arguments, **options):
        print(json.dumps([method, arguments, options]), file=self._process.stdin)

    def finish(self):
        line = self._process.stdout.readline()
        assert line, self.log
        result, fault = json.loads(line)
        if fault:
            raise InspanError(*fault)
        return result

    def close(self):
        self._process.communicate(timeout=60)
        self._log.close()


class StandIn:
    launcher = None

    def open(self, replica=0, model="unused", tp=1, pp=1, **settings):
        self.close()
        self.notices = []
        sizes = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp}
        settings = Settings(model=model, distributed_executor_backend="ray", **sizes, **settings)
        self.launcher = open_launcher(settings, replica, self.notices.append)
        return self.launcher.ranks

    def start(self, **env):
        """Each rank's findings. `env` is for the last rank alone."""
        envs = {len(self.launcher.ranks) - 1: env}
        self.group = RankGroup(self.launcher, "tests.cluster.member", Findings, envs)
        size = len(self.group.ranks)
        for rank, channel in enumerate(self.group.channels):
            channel.send(DeviceTaken(self.group.placement(rank, size)))
        findings = {}
        while len(findings) < size:
            wait(self.group.channels, 60)
            findings.update(self.group.receive())
        return [findings[rank] for rank in range(size)]

    def pids(self):
        return [member.pid for member in self.group.processes]

    def lost_rank(self):
        try:
            wait(self.group.channels, 60)
            self.group.receive()
        except RankLost as lost:
            return lost.rank

    def examine(self, rank):
        return self.group.processes[rank].examine()

    def stop(self):
        return self.group.stop()

    def renew(self, seconds=60, spare_after=60):
        from inspan.engine.cluster import launcher

        launcher.LOST_NODE_SECONDS, launcher.SPARE_AFTER_SECONDS = seconds, spare_after
        self.notices.clear()
        self.launcher.renew()
        return self.launcher.ranks

    def model_folders(self, folder):
        return self.launcher.model_folders(folder)

    def said(self):
        return self.notices

    def own_pid(self):
        return os.getpid()

    def device_count(self):
        return nodes.device_count()

    def survey(self, second_host_will, seconds=60):
        def address():
            if os.environ["TEST_HOST_ADDRESS"].endswith(".1"):
                return os.environ["TEST_HOST_ADDRESS"]
            if second_host_will == "hang":
                time.sleep(600)
            return __import__("a_module_that_it_lacks")

        findings = nodes.run_on_every_node(address, seconds)
        return [(host, at, getattr(result, "cause", result)) for host, at, result in findings]

    def close(self):
        if self.launcher:
            self.launcher.close()
            self.launcher = None


if __name__ == "__main__":
    stand_in = StandIn()
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Ray prints
    for line in sys.stdin:
        method, arguments, options = json.loads(line)
        try:
            reply = [getattr(stand_in, method)(*arguments, **options), None]
        except InspanError as error:
            reply = [None, error.args]
        print(msgspec.json.encode(reply).decode(), file=replies)
    stand_in.close()
