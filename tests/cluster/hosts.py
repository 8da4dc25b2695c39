"""Test hosts on one machine, each with its own network, processes, name, home and /dev/shm.

They have no default route and no DNS, and Ray's calls to the outside are off. Their namespaces
have no names and end with the test run, however that ends.
"""

import contextlib
import ctypes
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.serving import STOP_SECONDS, Server, environment, is_alive, wait_until

PROJECT = Path(__file__).parents[2]
UNSHARE = ["unshare", "--net", "--uts", "--ipc", "--pid", "--fork", "--mount-proc"]
CLONE_NEWNET = 0x40000000
HEAD = "10.77.0.1:6379"
INHERITED_NOT = ("RAY_", "NCCL_", "GLOO_", "VLLM_", "HF_", "XDG_", "CUDA_V", "HIP_V", "ROCR_V")


def why_no_hosts():
    if missing := [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]:
        return f"test hosts need {' and '.join(missing)}, from iproute2 and util-linux"
    script = "ip link add name a type veth peer name b && mount -t tmpfs shm /dev/shm"
    trial = subprocess.run([*UNSHARE, "sh", "-c", script], capture_output=True, text=True)
    return trial.returncode and f"test hosts need root, to make namespaces: {trial.stderr.strip()}"


class Host:
    """At 10.77.0.NUMBER on eth0. Its name resolves to a second interface that leads nowhere."""

    def __init__(self, number, name, folder):
        self.address = f"10.77.0.{number}"
        self.folder = folder / str(number)
        self.own = folder / "own"  # the same path on every host, with different contents
        self._ray = None
        for part in ("home", "own"):
            (self.folder / part).mkdir(parents=True)
        # Without this file Ray asks three cloud metadata services where it runs.
        (self.folder / "home/ray_bootstrap_config.yaml").write_text("{}")
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n10.88.0.{number} {name}\n")
        (self.folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        (self.folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        self.env = {k: v for k, v in environment().items() if not k.startswith(INHERITED_NOT)} | {
            "HOME": str(self.folder / "home"),
            "XDG_CACHE_HOME": str(folder / "cache"),
            "HF_HOME": str(self.folder / "home/.cache/huggingface"),
            "HF_HUB_OFFLINE": "1",
            "PYTHONPATH": f"{Path(__file__).parent / 'quiet_ray'}:{PROJECT}:{PROJECT / 'src'}",
            "PYTHONUNBUFFERED": "1",
            "TEST_HOST_ADDRESS": self.address,
            "GRPC_DNS_RESOLVER": "native",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "off:",
            "RAY_enable_metrics_collection": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(folder / "token"),
            "RAY_TMPDIR": str(self.own),
        }
        # The first process of the host waits for its input to close, and takes the rest with it.
        self._holder = subprocess.Popen(
            [*UNSHARE, "bash", "-c", "echo $$; read"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline() == b"1\n"
        self.pid = psutil.Process(self._holder.pid).children()[0].pid
        self.enter = ["nsenter", f"--target={self.pid}", "-n", "-u", "-i", "-p", "-m"]
        self.shell(
            f"""hostname {name}
            for f in hosts resolv.conf nsswitch.conf; do mount --bind {self.folder}/$f /etc/$f; done
            mount -t tmpfs shm /dev/shm
            mount --bind {self.folder}/own {self.own}
            ip link set lo up
            ip link add name lan0 up type veth peer name lan1
            ip link set lan1 up
            ip address add 10.88.0.{number}/24 dev lan0"""
        )

    def shell(self, script):
        subprocess.run([*self.enter, "sh", "-ec", script], check=True, timeout=30)

    def python(self, *arguments, env=None, **options):
        command = [*self.enter, sys.executable, *map(str, arguments)]
        return subprocess.Popen(command, env=self.env | (env or {}), **options)

    @contextlib.contextmanager
    def serving(self, *arguments):
        """`inspan serve` on the host's loopback, which this thread is on meanwhile."""
        unset = [f"--unset={name}" for name in os.environ if name not in self.env]
        with self.network():
            server = Server(arguments, self.env, self.folder / "log", [*self.enter, "env", *unset])
            try:
                server.wait_until_ready()
                yield server
            finally:
                print(server.log)
                if server.process.poll() is None:  # it is nsenter, which passes no signal on
                    psutil.Process(server.process.pid).children()[0].terminate()
                server.process.wait(STOP_SECONDS)
                server.stop()

    def start_ray(self, cpus=1, gpus=0, env=None):
        is_head = HEAD.startswith(f"{self.address}:")
        role = "--head --port=6379 --include-dashboard=false" if is_head else f"--address={HEAD}"
        flags = f"""{role} --node-ip-address={self.address} --block --num-cpus={cpus}
            --num-gpus={gpus} --resources={{"TPU":0}} --object-store-memory=100000000
            --disable-usage-stats --include-log-monitor=false"""
        log = self.folder / "ray.log"
        with log.open("wb") as output:
            self._ray = self.python(
                *("-m", "ray.scripts.scripts", "start", *flags.split()),
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

        def has_started():
            assert self._ray.poll() is None, log.read_text()
            return "Ray runtime started" in log.read_text()

        wait_until(has_started, "Ray to start", 120)

    def stop_ray(self):
        """The raylet tells the head that it is leaving. The rest would take 30 s to follow."""
        for raylet in self.processes("raylet/raylet --").values():
            raylet.terminate()
        wait_until(lambda: not self.processes("raylet/raylet --"), "the raylet to leave")
        for pid, process in self.processes().items():
            with contextlib.suppress(psutil.NoSuchProcess):
                if pid != 1:
                    process.kill()
        self._ray.wait(30)

    def processes(self, containing=""):
        """Its live processes, by the pids that they have on this host."""
        found = {}
        namespace = os.readlink(f"/proc/{self.pid}/ns/pid")
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/pid") != namespace:
                    continue
                if is_alive(process) and containing in " ".join(process.cmdline()):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    pids = status.partition("NSpid:")[2].partition("\n")[0].split()
                    found[int(pids[-1])] = psutil.Process(process.pid)
        return found

    @contextlib.contextmanager
    def network(self):
        """Sockets that this thread makes meanwhile belong to the host."""
        libc = ctypes.CDLL(None)
        with open("/proc/thread-self/ns/net") as home, open(f"/proc/{self.pid}/ns/net") as away:
            assert libc.setns(away.fileno(), CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert libc.setns(home.fileno(), CLONE_NEWNET) == 0

    def close(self):
        self._holder.stdin.close()
        if self._ray:
            self._ray.wait(30)
        self._holder.wait(30)
        self._holder.stdout.close()


class Network:
    """Hosts that are all called `name`, and the switch between them."""

    def __init__(self, count, name):
        self._folder = Path(tempfile.mkdtemp(prefix="h"))  # short: it will hold Unix sockets
        (self._folder / "own").mkdir()
        (self._folder / "token").write_text(secrets.token_hex(32))
        self._switch = Host(0, "switch", self._folder)
        self.hosts = [Host(number, name, self._folder) for number in range(1, count + 1)]
        self._on_switch("link add name switch up type bridge")
        for host in self.hosts:
            self._on_switch(f"link add name p{host.pid} type veth peer name eth0 netns {host.pid}")
            self._on_switch(f"link set p{host.pid} master switch up")
            host.shell(f"ip address add {host.address}/24 dev eth0; ip link set eth0 up")

    @contextlib.contextmanager
    def cut_off(self, host):
        """Its packets vanish, and its own link stays up, so that nothing tells it."""
        self._on_switch(f"link set p{host.pid} nomaster")
        try:
            yield
        finally:
            self._on_switch(f"link set p{host.pid} master switch")

    def close(self):
        for host in [*self.hosts, self._switch]:
            host.close()
        shutil.rmtree(self._folder)

    def _on_switch(self, command):
        enter = ["nsenter", f"--target={self._switch.pid}", "-n"]
        subprocess.run([*enter, "ip", *command.split()], check=True, timeout=30)
