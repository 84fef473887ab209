"""The helpers that start the tests' ranks."""

import socket

from ranks import reserved_ports


def test_reserved_ports_go_to_no_other_server():
    handed_out = set()
    with reserved_ports(100) as ports:
        for _ in range(3000):  # of some 14,000 ports, so released ones would come up about 20 times
            with socket.create_server(("127.0.0.1", 0)) as server:
                handed_out.add(server.getsockname()[1])
    assert handed_out.isdisjoint(ports)
