"""Causes in how the server was started, and in its processes."""

from inspan.core.errors import Cause
from inspan.diagnosis.catalogue.entry import Basis, Entry, Program

ENTRIES = (
    Entry(
        Cause.BAD_SETTING,
        "A flag is unknown, or its value cannot be used.",
        "Correct the flag that the message names. `--help` lists them all.",
        Basis.OWN_CHECK,
    ),
    Entry(
        Cause.PORT_IN_USE,
        "Another process listens on the HTTP port, or on the port where ranks meet. Often it is "
        "an earlier server.",
        "Stop that process (`ss -ltnp` names it), or choose another port.",
        Basis.OWN_CHECK,
    ),
    Entry(
        Cause.CUDA_AFTER_FORK,
        "The parent process used the GPU and then forked its workers. CUDA and HIP do not "
        "survive a fork, and an import is enough to start them.",
        "Start the workers with `spawn`, and keep your script's own work under "
        "`if __name__ == '__main__':`.",
        Basis.GENERAL,
        for_program={Program.VLLM: "Set VLLM_WORKER_MULTIPROC_METHOD=spawn."},
    ),
    Entry(
        Cause.WORKER_DIED,
        "A worker process ended with no error of its own: it was killed, or a driver crashed it.",
        "Read the log just above the message, and `dmesg`. `inspan doctor` tests the cards.",
        Basis.OWN_CHECK,
    ),
    Entry(
        Cause.KEEPER_FAILED,
        "A worker could not share memory with its keeper, the process that holds the weights and "
        "the cache: the keeper has ended, or the driver refused.",
        "Inspan starts again by itself. If it recurs, use --no-keeper.",
        Basis.OWN_CHECK,
    ),
    Entry(
        Cause.WORKER_STALLED,
        "A worker did not answer within its deadline. It was stopped, or it is stuck in a driver "
        "call or a collective.",
        "The worker's stack in the log shows where it waited. `inspan doctor` tests the cards "
        "and the links between them.",
        Basis.OWN_CHECK,
    ),
    Entry(
        Cause.ENGINE_DIED,
        "The process that schedules requests ended.",
        "Read the log just above the message, and `dmesg` in case memory ran out.",
        Basis.OWN_CHECK,
    ),
    Entry(
        Cause.NOT_READY,
        "A request came while the model was still loading.",
        "Send it again once `GET /health` answers 200.",
        Basis.OWN_CHECK,
    ),
    Entry(
        Cause.SHUT_DOWN,
        "The server was told to stop while the request was open.",
        "Send the request again to a running server.",
        Basis.OWN_CHECK,
    ),
    Entry(
        Cause.SERVER_UNREACHABLE,
        "`inspan chat` or `inspan bench` could not connect to the server.",
        "Start the server, and check the address and the port.",
        Basis.OWN_CHECK,
    ),
    Entry(
        Cause.REQUEST_FAILED,
        "The server refused a request from `inspan chat` or `inspan bench`, or broke off its "
        "reply.",
        "The message holds the server's reason. Its log may say more.",
        Basis.OWN_CHECK,
    ),
    Entry(
        Cause.INTERNAL_ERROR,
        "Inspan met an error that it does not know.",
        "Report it as a bug, with the traceback and the file from `inspan doctor --report FILE`.",
        Basis.OWN_CHECK,
    ),
)
