"""Addresses and listening sockets, for IPv4 and IPv6 alike."""

import asyncio
import ipaddress
import os
import socket
from contextlib import suppress

import psutil

from baton_core.errors import StartupError

LOOPBACK = "127.0.0.1"
_BEYOND_THE_GATEWAY = "192.0.2.1"  # reserved for documentation, so only a default route covers it


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"expected HOST:PORT, not {address!r}")
    return host.strip("[]"), int(port)


def is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str, port: int) -> socket.socket:
    """A listening socket. Port 0 takes any free port, and `::` takes IPv4 callers too."""
    try:
        return socket.create_server(
            (host, port),
            family=socket.AF_INET6 if ":" in host else socket.AF_INET,
            backlog=2048,
            dualstack_ipv6=host == "::" and socket.has_dualstack_ipv6(),
        )
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise StartupError(f"cannot listen on {join_address(host, port)}: {cause}") from None


def free_port(host: str = LOOPBACK) -> int:
    with listen(host, 0) as probe:
        return int(probe.getsockname()[1])


async def until_listening(host: str, port: int, poll_seconds: float = 0.01) -> None:
    while True:
        try:
            _, writer = await asyncio.open_connection(host, port)
        except OSError:
            await asyncio.sleep(poll_seconds)
        else:
            return writer.close()


def local_host_towards(peer: str) -> str:
    """This machine's address on the route to `peer`. Connecting a UDP socket sends nothing."""
    family, kind, _, _, address = socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def is_loopback_alias(host: str) -> bool:
    """Whether a name stands for loopback without saying so, as a Debian host's own name does."""
    return not is_loopback(host) and any(map(is_loopback, _resolve(host)))


def routable_host(*, with_ipv6: bool) -> str:
    """Where other machines can reach this one: its name, or else one of its addresses."""
    name = socket.gethostname()
    resolved = _resolve(name)
    if resolved and not any(map(is_loopback, resolved)):
        return name
    addresses = _interface_addresses(socket.AF_INET)
    if with_ipv6 and not addresses:
        addresses = _interface_addresses(socket.AF_INET6)
    if len(addresses) <= 1:
        return addresses[0] if addresses else LOOPBACK
    with suppress(OSError):
        return local_host_towards(_BEYOND_THE_GATEWAY)
    raise StartupError(
        f"the host name {name} gives no address that other machines can reach, and there is no "
        f"default route; give --advertise-host one of {', '.join(addresses)}"
    )


def _resolve(host: str) -> list[str]:
    try:
        return [str(address[0]) for *_, address in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError):
        return []


def _interface_addresses(family: socket.AddressFamily) -> list[str]:
    entries = [entry for entries in psutil.net_if_addrs().values() for entry in entries]
    addresses = [ipaddress.ip_address(entry.address) for entry in entries if entry.family == family]
    return [str(each) for each in addresses if not (each.is_loopback or each.is_link_local)]
