"""Run a lighthouse: python -m ftrt.lighthouse."""

import argparse
import contextlib
import logging
import signal
import sys
import threading
from typing import NoReturn

from ftrt import _net
from ftrt.coord import lighthouse_server as server
from ftrt.errors import ConfigError


def _whole_number(text: str) -> int:
    try:
        if float(text).is_integer():
            return int(float(text))
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a whole number, not {text!r}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bind", default="127.0.0.1:29510", metavar="HOST:PORT", help="default: %(default)s"
    )
    for name, default, meaning in [
        ("min_replicas", 1, "fewest replicas that may train"),
        ("join_timeout_ms", server.JOIN_TIMEOUT_MS, "how long a round waits for a late member"),
        ("quorum_tick_ms", server.QUORUM_TICK_MS, "how often timeouts are checked"),
        ("heartbeat_timeout_ms", server.HEARTBEAT_TIMEOUT_MS, "silence that counts as death"),
    ]:
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            f"--{name}",
            type=_whole_number,
            default=default,
            metavar="N",
            help=f"{meaning} (default: %(default)s)",
        )


def run(args: argparse.Namespace) -> int:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    _allow_many_connections()
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    with contextlib.ExitStack() as stack:
        lighthouse = server.LighthouseServer(
            args.bind,
            args.min_replicas,
            args.join_timeout_ms,
            args.quorum_tick_ms,
            args.heartbeat_timeout_ms,
        )
        stack.callback(lighthouse.shutdown)
        address = lighthouse.address()
        print(f"Lighthouse at {address}. Replicas need FTRT_LIGHTHOUSE={address}", flush=True)
        host, port = _net.split_address(address, "--bind")
        if _net.is_loopback(_net.resolve(host, "--bind")):
            print(
                f"Only this machine can reach it. For others: --bind '[::]:{port}', with the "
                "same FTRT_SECRET set here and in every replica.",
                flush=True,
            )
        stop.wait()
    return 0


def _allow_many_connections() -> None:
    import resource

    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def main() -> int:
    parser = _Parser(prog="ftrt.lighthouse", description="Decides which replicas train together.")
    add_arguments(parser)
    try:
        return run(parser.parse_args())
    except ConfigError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
