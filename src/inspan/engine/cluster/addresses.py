"""Which of its addresses a machine gives to the others. Host names play no part."""

import ipaddress
import socket
from collections.abc import Mapping

import psutil

from inspan.core.errors import Cause, InspanError
from inspan.diagnosis.machine.network import named_interfaces

INTERFACE_VARIABLES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")
_DISCARD_PORT = 9


def chosen_address(environ: Mapping[str, str], ray_address: str) -> str | None:
    """The one that the user's variables ask for, if they do."""
    if address := environ.get("VLLM_HOST_IP"):
        if address not in own_interfaces():
            raise _not_here("VLLM_HOST_IP", address, "address")
        return address
    for name in INTERFACE_VARIABLES:
        if value := environ.get(name):
            if not (addresses := addresses_named(name, value)):
                raise _not_here(name, value, "interface")
            return ray_address if ray_address in addresses else addresses[0]
    return None


def addresses_named(variable: str, value: str) -> list[str]:
    interfaces = own_interfaces()
    names = named_interfaces(variable, value, dict.fromkeys(interfaces.values()))
    found = [at for name in names for at, its in interfaces.items() if its == name]
    return [at for at in found if not (value[:1] == "^" and ipaddress.ip_address(at).is_loopback)]


def address_towards(peer: str) -> str:
    """The source of the route to `peer`. Connecting a UDP socket sends nothing."""
    with socket.socket(socket.AF_INET6 if ":" in peer else socket.AF_INET, socket.SOCK_DGRAM) as s:
        try:
            s.connect((peer, _DISCARD_PORT))
        except OSError as error:
            raise InspanError(
                Cause.WRONG_INTERFACE,
                f"There is no route to {peer}, which another machine uses: {error.strerror}.",
                "Set VLLM_HOST_IP or NCCL_SOCKET_IFNAME to a network that all the machines "
                "share, or unset them.",
            ) from None
        return str(s.getsockname()[0])


def own_interfaces() -> dict[str, str]:
    """By address, IPv4 first. An IPv6 address with a "%" is good for one link only."""
    return {
        entry.address: name
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == family and "%" not in entry.address
    }


def _not_here(variable: str, value: str, kind: str) -> InspanError:
    present = ", ".join(f"{name} ({address})" for address, name in own_interfaces().items())
    return InspanError(
        Cause.WRONG_INTERFACE,
        f"{variable} is {value!r}, but the machine has no such {kind}. It has {present}.",
        f"Unset {variable}, and Inspan finds the interface from the routes between the machines.",
    )
