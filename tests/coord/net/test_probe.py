import socket

from ftrt.coord.net import probe


def test_only_silence_counts_as_a_cut(free_port):
    with (
        socket.create_server(("127.0.0.1", 0)) as listening,
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),  # the kernel drops further requests
    ):
        ports = listening.getsockname()[1], free_port(), full.getsockname()[1]
        addresses = (*(f"127.0.0.1:{port}" for port in ports), "no address")
        assert probe.unreachable(addresses, 0.3) == (2,)
