"""Two nodes on one machine: network namespaces joined by a link. Making them needs root and iproute2."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

ADDRESSES = ("192.0.2.1", "192.0.2.2")
LINK = "wire"


@dataclass(frozen=True)
class Node:
    namespace: str
    address: str

    def inside(self, command: Sequence[str]) -> list[str]:
        return ["ip", "netns", "exec", self.namespace, *command]

    def kill(self) -> None:
        while pids := ip(f"netns pids {self.namespace}").split():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)


def throttle(bytes_a_second: float) -> None:
    """From inside a node: what it sends. The bucket is small, so that an idle link saves up little."""
    burst = max(16_000, bytes_a_second / 1000)
    rule = f"qdisc replace dev {LINK} root tbf rate {8 * bytes_a_second:.0f}bit burst {burst:.0f} limit 16000000"
    subprocess.run(["tc", *rule.split()], check=True)


def ip(words: str) -> str:
    return subprocess.run(["ip", *words.split()], check=True, stdout=subprocess.PIPE, text=True).stdout


@contextmanager
def two_nodes() -> Iterator[list[Node]]:
    if os.geteuid() != 0:
        sys.exit("Only root can make network namespaces.")
    nodes = [Node(f"attnres-{os.getpid()}-{number}", address) for number, address in enumerate(ADDRESSES)]
    with ExitStack() as cleanup:
        for node in nodes:
            ip(f"netns add {node.namespace}")
            cleanup.callback(ip, f"netns delete {node.namespace}")
            cleanup.callback(node.kill)
        ip(f"link add {LINK} netns {nodes[0].namespace} type veth peer name {LINK} netns {nodes[1].namespace}")
        for node in nodes:
            for words in (f"address add {node.address}/24 dev {LINK}", f"link set {LINK} up", "link set lo up"):
                ip(f"-netns {node.namespace} {words}")
        yield nodes
