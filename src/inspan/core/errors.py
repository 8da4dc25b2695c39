"""The two kinds of failure: a fault with a named cause, and a bad request."""

from enum import Enum

import msgspec


class Cause(str, Enum):
    """Ids that users search for, so a value never changes."""

    BAD_SETTING = "bad-setting"
    COLLECTIVE_LIBRARY_BUG = "collective-library-bug"
    CUDA_AFTER_FORK = "cuda-after-fork"
    DRIVER_MISMATCH = "driver-mismatch"
    DTYPE_UNSUPPORTED = "dtype-unsupported"
    ENGINE_DIED = "engine-died"
    GFX_OVERRIDE_WRONG = "gfx-override-wrong"
    GPU_ARCH_MISSING = "gpu-arch-missing"
    GPU_FAULTY = "gpu-faulty"
    GPU_MEMORY_FAULT = "gpu-memory-fault"
    GPU_NOT_ACCESSIBLE = "gpu-not-accessible"
    GPU_OUT_OF_MEMORY = "gpu-out-of-memory"
    HEADS_NOT_DIVISIBLE = "heads-not-divisible"
    HOST_OUT_OF_MEMORY = "host-out-of-memory"
    HUB_UNREACHABLE = "hub-unreachable"
    INTERNAL_ERROR = "internal-error"
    KEEPER_FAILED = "keeper-failed"
    KV_CACHE_TOO_SMALL = "kv-cache-too-small"
    MEMLOCK_LIMIT = "memlock-limit"
    MISSING_MODULE = "missing-module"
    MODEL_DAMAGED = "model-damaged"
    MODEL_NOT_FOUND = "model-not-found"
    MODEL_UNSUPPORTED = "model-unsupported"
    NAN_LOGITS = "nan-logits"
    NOT_ENOUGH_GPUS = "not-enough-gpus"
    NOT_READY = "not-ready"
    P2P_BROKEN = "p2p-broken"
    PCIE_ATOMICS_MISSING = "pcie-atomics-missing"
    PEER_UNREACHABLE = "peer-unreachable"
    PORT_IN_USE = "port-in-use"
    RDMA_MISCONFIGURED = "rdma-misconfigured"
    REQUEST_FAILED = "request-failed"
    SERVER_UNREACHABLE = "server-unreachable"
    SHM_TOO_SMALL = "shm-too-small"
    SHUT_DOWN = "shut-down"
    TOO_FEW_STATES = "too-few-states"
    TRANSPORT_BROKEN = "transport-broken"
    TRITON_KERNEL_FAILED = "triton-kernel-failed"
    TRITON_UNUSABLE = "triton-unusable"
    VERSION_SKEW = "version-skew"
    VISIBLE_DEVICES_CONFLICT = "visible-devices-conflict"
    WORKER_DIED = "worker-died"
    WORKER_STALLED = "worker-stalled"
    WRONG_INTERFACE = "wrong-interface"


class InspanError(Exception):
    """A fault. `cause` is its id, `seen` says what happened, and `fix` what to do about it."""

    def __init__(self, cause: str, seen: str, fix: str) -> None:
        self.cause: str = cause.value if isinstance(cause, Cause) else cause
        self.seen = seen
        self.fix = fix
        super().__init__(self.cause, seen, fix)

    def __str__(self) -> str:
        return f"[{self.cause}] {self.seen}\nFix: {self.fix}"


def bad_setting(seen: str, fix: str) -> InspanError:
    return InspanError(Cause.BAD_SETTING, seen, fix)


class RequestError(ValueError):
    """A request that cannot be served as written. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class Fault(msgspec.Struct, frozen=True, tag=True):
    """An InspanError on its way between processes."""

    cause: str
    seen: str
    fix: str

    @classmethod
    def of(cls, error: InspanError) -> "Fault":
        return cls(error.cause, error.seen, error.fix)

    def error(self) -> InspanError:
        return InspanError(self.cause, self.seen, self.fix)


def as_fault(error: Exception, where: str) -> InspanError:
    """Give a cause to an exception that has none, which is a bug of ours."""
    if isinstance(error, InspanError):
        return error
    return InspanError(
        Cause.INTERNAL_ERROR,
        f"{where} raised {type(error).__name__}: {error}",
        "Report this as a bug, with the traceback from the log.",
    )
