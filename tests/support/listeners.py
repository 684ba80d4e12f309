"""Gives a node further listeners, each with its own settings, and connects to them."""

import socket
import ssl
import subprocess
from types import SimpleNamespace

from cluster import START, free_ports
from raw_client import RawClient
from secured import authenticate
from wire import pack

PLAIN = "org.apache.kafka.common.security.plain.PlainLoginModule"
PROVIDERS = "org.apache.kafka.common.config.provider"


def shell(directory, *commands):
    done = subprocess.run(" && ".join(commands), shell=True, cwd=directory, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def add_listener(node, name, protocol, settings=None):
    """Adds a listener to the node's file, and returns the listener's port."""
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
    return RawClient(SimpleNamespace(host="127.0.0.1", port=port))


def authenticates(port, user, password, mechanism="PLAIN"):
    return not authenticate(connect(port), mechanism, user, password).error_code


def admits(port, own=None, trusted=None, version=ssl.TLSVersion.TLSv1_3):
    """Whether the node accepts the client certificate `own`. `trusted` is the client's CA file."""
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
