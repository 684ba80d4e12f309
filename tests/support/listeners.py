"""Gives a node further listeners, each with its own settings, and knocks at them."""

import socket
import ssl
import subprocess
from types import SimpleNamespace

from cluster import START, free_ports
from peer import Peer
from secured import log_in
from wire import pack

PLAIN = "org.apache.kafka.common.security.plain.PlainLoginModule"
PROVIDERS = "org.apache.kafka.common.config.provider"


def shell(directory, *commands):
    done = subprocess.run(" && ".join(commands), shell=True, cwd=directory, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def add_listener(node, name, protocol, settings=None):
    """Returns its port."""
    [port], known = free_ports(1), node.settings
    protocols = known.get(
        "listener.security.protocol.map", "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT"
    )
    node.configure(
        {
            "listeners": f"{known['listeners']},{name}://127.0.0.1:{port}",
            "listener.security.protocol.map": f"{protocols},{name}:{protocol}",
        }
        | {f"listener.name.{name}.{key}": value for key, value in (settings or {}).items()}
    )
    return port


def refusal(node):
    """All that a node prints when it will not start."""
    command = [*node.launcher, *START, node.config]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1, done
    return done.stderr


def connect(port):
    return Peer(SimpleNamespace(host="127.0.0.1", port=port))


def logs_in(port, user, password, mechanism="PLAIN"):
    return not log_in(connect(port), mechanism, user, password).error_code


def admits(port, own=None, trusted=None, version=ssl.TLSVersion.TLSv1_3):
    """Whether a client that shows the PEM file `own` is answered. The node must be `trusted`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.maximum_version = False, version
    if trusted:
        context.load_verify_locations(trusted)
    else:
        context.verify_mode = ssl.CERT_NONE
    if own:
        context.load_cert_chain(own)
    try:
        with context.wrap_socket(socket.create_connection(("127.0.0.1", port), 30)) as secured:
            secured.sendall(pack("ihhih", 10, 18, 0, 1, -1))  # ApiVersions
            return bool(secured.recv(4))
    except (ssl.SSLError, ConnectionError):
        return False
