"""Addresses and interfaces. gloo and NCCL are told an interface, and listen on its first IPv4 address."""

import fcntl
import socket
import struct
from contextlib import suppress
from typing import NamedTuple

from htserve.errors import UserError

SIOCGIFADDR = 0x8915


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    def resolved(self) -> "Address":
        """Raises `OSError`."""
        return Address(socket.gethostbyname(self.host), self.port)


def interface_with(ip: str) -> str:
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no address
                if socket.inet_ntoa(fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24]) == ip:
                    return name
    raise UserError(
        f"{ip} is not the first IPv4 address of any interface of this host. Give --dist-init-addr the address at which "
        "the other nodes reach node 0."
    )


def interface_towards(address: Address) -> str:
    """Raises `OSError` if there is no route. Connecting a datagram socket sends nothing."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return interface_with(probe.getsockname()[0])
