"""Builds the real image around the binary under test, and runs it without a container engine.

Buildah runs a command as the image's user, under the default seccomp profile of containers. The
root is read-only, and each container is a host of a private network.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import threading
from pathlib import Path

from cluster import PENSTOCK, REPOSITORY, eventually
from network import why_unavailable

DOCKER = REPOSITORY / "packaging" / "docker"
USER = 1000


def why_no_containers():
    return why_unavailable() or (not shutil.which("buildah") and "buildah is not installed")


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done
    return done.stdout


class Image:
    """The Dockerfile's last stage. Its first stage, which compiles, needs a base image."""

    def __init__(self, root):
        self.root = root
        self.buildah = ["buildah", "--storage-driver=vfs", f"--root={root}/store"]
        self.buildah.append(f"--runroot={root}/run")
        stage = root / "stage"
        output_of(DOCKER / "collect-files", PENSTOCK, stage / "image")
        flags = ["--format=docker", "--pull-never", f"--build-context=build={stage}"]
        output_of(*self.buildah, "build", *flags, "-f", DOCKER / "Dockerfile", "-tpenstock", stage)
        described = json.loads(output_of(*self.buildah, "inspect", "--type=image", "penstock"))
        self.config = described["Docker"]["config"]
        limits = ["--ulimit=nofile=4096:4096", "--ulimit=nproc=1024:1024"]
        self.name = output_of(*self.buildah, "from", "--pull-never", *limits, "penstock").strip()
        self.files = Path(output_of(*self.buildah, "mount", self.name).strip())
        # Buildah would mount a volume of its own over the one that a test gives.
        for point in self.config["Volumes"]:
            output_of(*self.buildah, "config", f"--volume={point}-", self.name)
        # The first run makes the mount points of every container, which a read-only root cannot.
        output_of(*self.buildah, "run", "--isolation=chroot", self.name, "penstock", "--version")

    def volume(self, path, mount_point):
        """A new volume, with the owner and mode that the image has at its mount point."""
        model = (self.files / mount_point.lstrip("/")).stat()
        path.mkdir(mode=model.st_mode)
        os.chown(path, model.st_uid, model.st_gid)
        return path


class Container:
    def __init__(self, image, launcher, output, mounts, env=None):
        self.output, self.process = output, None
        nameless = image.root / "resolv.conf"
        nameless.touch()
        mounts = {"/etc/resolv.conf": nameless} | mounts
        for point in (image.files / point.lstrip("/") for point in mounts):
            if not point.exists():
                point.mkdir(parents=True)
        # Buildah itself writes to /run.
        read_only = 'mount --bind -o ro "$0" "$0" && mount -t tmpfs run "$0/run" && exec "$@"'
        self.prefix = [
            *("env", f"TMPDIR={image.root}"),
            *(*launcher, "unshare", "--mount", "sh", "-c", read_only, image.files),
            *(*image.buildah, "run", "--isolation=chroot", "--network=host", "--no-hosts"),
            *(f"--volume={source}:{point}" for point, source in mounts.items()),
            *(f"--env={name}={value}" for name, value in (env or {}).items()),
            *(image.name, "--"),
        ]

    def run(self, *command):
        return subprocess.run([*self.prefix, *command], capture_output=True, text=True, timeout=60)

    def start(self, *command):
        with self.output.open("wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = subprocess.Popen([*self.prefix, *command], **streams)
        return self

    def await_log(self, words):
        def has_words():
            has_ended = self.process.poll() is not None
            assert not has_ended, self.output.read_text()
            return words in self.output.read_text()

        eventually(has_words, f"{self.output.name} has {words!r}")

    def _processes(self):
        """Buildah's process and its descendants, of which the node is the last."""
        pids = [self.process.pid]
        for pid in pids:
            with contextlib.suppress(OSError):
                for children in Path(f"/proc/{pid}/task").glob("*/children"):
                    pids.extend(map(int, children.read_text().split()))
        return pids

    def stop(self):
        os.kill(self._processes()[-1], signal.SIGTERM)
        assert self.process.wait(60) == 0, self.output.read_text()

    def kill(self):
        if self.process and self.process.poll() is None:
            for pid in reversed(self._processes()):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self.process.wait()


@contextlib.contextmanager
def published(address, target):
    """Forwards connections to the address that `target` returns, as a published port does."""

    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def serve(client):
        with client, contextlib.suppress(OSError), socket.create_connection(target(), 1) as server:
            server.settimeout(None)
            threading.Thread(target=copy, args=[server, client], daemon=True).start()
            copy(client, server)

    def accept():
        with contextlib.suppress(OSError):
            while client := listener.accept()[0]:
                threading.Thread(target=serve, args=[client], daemon=True).start()

    with socket.create_server(address) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)
