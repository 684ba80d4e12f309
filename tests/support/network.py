"""A private network of namespaces, whose links can be cut. It has no route to anywhere else."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import uuid

CLIENT = 254
CLONE_NEWNET = 0x40000000
# nft is in sbin, which not every path has.
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


def run(line, text=None):
    program, *arguments = line.split()
    command = [shutil.which(program, path=PATH), *arguments]
    result = subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, f"{line}: {result.stderr}"


def why_unavailable():
    """Returns the reason why this host cannot make a private network, or a false value."""
    if os.geteuid() != 0:
        return "making network namespaces needs root"
    for program in "ip", "nft", "nsenter", "unshare":
        if not shutil.which(program, path=PATH):
            return f"{program} is not installed"
    probe = subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True, text=True)
    return probe.returncode and f"this root may not make namespaces: {probe.stderr.strip()}"


def enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), f"cannot enter {namespace.name}")


class Network:
    """A namespace for each host, and one for the bridge and CLIENT.

    Inside `with`, the calling thread and its new threads are in the namespace of CLIENT.
    """

    def __init__(self, hosts):
        tag = uuid.uuid4().hex[:8]
        self.hosts = list(hosts)
        self.names = {host: f"penstock-{tag}-{host}" for host in (CLIENT, *hosts)}
        self.addresses = {host: f"10.77.0.{host}" for host in self.names}

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            for name in self.names.values():
                run(f"ip netns add {name}")
                undo.callback(run, f"ip netns delete {name}")
                run(f"ip -n {name} link set lo up")
            self._wire()
            home = undo.enter_context(open("/proc/thread-self/ns/net"))
            with open(f"/run/netns/{self.names[CLIENT]}") as hub:
                enter(hub)
            undo.callback(enter, home)
            self.undo = undo.pop_all()
        return self

    def __exit__(self, *_):
        self.undo.close()

    def _wire(self):
        hub = f"ip -n {self.names[CLIENT]}"
        run(f"{hub} link add hub up type bridge")
        run(f"{hub} address add {self.addresses[CLIENT]}/24 dev hub")
        for host in self.hosts:
            name = self.names[host]
            run(f"{hub} link add port{host} type veth peer name eth0 netns {name}")
            run(f"{hub} link set port{host} master hub up")
            run(f"ip -n {name} address add {self.addresses[host]}/24 dev eth0")
            run(f"ip -n {name} link set eth0 up")
        for host in self.names:
            self._nft(host, "add table ip faults")
            self._nft(host, "add chain ip faults input { type filter hook input priority 0; }")

    def _nft(self, host, rule):
        run(f"ip netns exec {self.names[host]} {shutil.which('nft', path=PATH)} -f -", rule)

    def launcher(self, host):
        return ["nsenter", f"--net=/run/netns/{self.names[host]}"]

    def drop(self, senders, receivers, match=""):
        """Drops packets on arrival, so that their sender is told nothing."""
        sources = ", ".join(self.addresses[sender] for sender in senders)
        for host in receivers:
            self._nft(host, f"add rule ip faults input ip saddr {{ {sources} }} {match} drop")

    def cut(self, these, those):
        self.drop(these, those)
        self.drop(those, these)

    def heal(self):
        for host in self.names:
            self._nft(host, "flush chain ip faults input")
