"""Renders the Helm chart, and runs its pods in the real image as a kubelet would."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path

import yaml

from cluster import QUIET, REPOSITORY, eventually
from container import Container, published
from network import CLIENT

CHART = REPOSITORY / "packaging/helm/penstock"
HELM = shutil.which("helm", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")


def helm(*arguments, values):
    command = [HELM, *arguments, CHART, "--namespace=streams", "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(values):
    """The chart's objects, by kind and name."""
    done = helm("template", "kafka", values=values)
    assert done.returncode == 0, done.stderr
    objects = {}
    for one in filter(None, yaml.safe_load_all(done.stdout)):
        objects.setdefault(one["kind"], {})[one["metadata"]["name"]] = one
    return objects


class Pod:
    """A pod of a StatefulSet. Its volume stays, and it has a new address each time it starts."""

    def __init__(self, release, stateful_set, index):
        self.release, self.spec = release, stateful_set["spec"]["template"]["spec"]
        self.name, self.zone = f"{stateful_set['metadata']['name']}-{index}", f"zone-{index}"
        self.dns_name = (
            f"{self.name}.{stateful_set['spec']['serviceName']}.streams.svc.cluster.local"
        )
        [self.main], self.host, self.container = self.spec["containers"], None, None
        [claim] = stateful_set["spec"]["volumeClaimTemplates"]
        data = release.root / self.name
        (data / "lost+found").mkdir(mode=0o700, parents=True)
        os.chown(data, 0, self.spec["securityContext"]["fsGroup"])
        data.chmod(0o2775)
        self.volumes = {claim["metadata"]["name"]: data}

    @property
    def address(self):
        return self.release.network.addresses[self.host]

    def port(self, name):
        return {port["name"]: port["containerPort"] for port in self.main["ports"]}[name]

    def _value(self, source):
        if secret := source.get("secretKeyRef"):
            return self.release.secrets[secret["name"]][secret["key"]]
        return {
            "metadata.name": self.name,
            "metadata.labels['topology.kubernetes.io/zone']": self.zone,
            "status.hostIP": self.release.network.addresses[CLIENT],
        }[source["fieldRef"]["fieldPath"]]

    def _project(self, volume):
        """Writes a ConfigMap's or a secret's keys as files."""
        if secret := volume.get("secret"):
            files, mode = self.release.secrets[secret["secretName"]], secret["defaultMode"]
        else:
            files, mode = (
                self.release.objects["ConfigMap"][volume["configMap"]["name"]]["data"],
                0o644,
            )
        folder = self.release.root / f"{self.name}-{self.host}-{volume['name']}"
        folder.mkdir()
        for name, text in files.items():
            (folder / name).write_text(text)
            (folder / name).chmod(mode)
            os.chown(folder / name, 0, self.spec["securityContext"]["fsGroup"])
        return folder

    def _create(self, spec):
        release = self.release
        env = {one["name"]: self._value(one["valueFrom"]) for one in spec["env"]}
        mounts = {one["mountPath"]: self.volumes[one["name"]] for one in spec["volumeMounts"]}
        mounts["/etc/hosts"] = release.hosts_file
        output = release.root / f"{self.name}-{self.host}.out"
        container = Container(
            release.image, release.network.launcher(self.host), output, mounts, env
        )
        return container, [
            re.sub(r"\$\((\w+)\)", lambda it: env[it[1]], w) for w in spec["command"]
        ]

    def start(self):
        """Returns once the node runs, which is before its name has its new address."""
        self.host = next(self.release.free_hosts)
        self.volumes |= {volume["name"]: self._project(volume) for volume in self.spec["volumes"]}
        for container, command in map(self._create, self.spec["initContainers"]):
            done = container.run(*command)
            assert done.returncode == 0, done.stderr
        self.container, command = self._create(self.main)
        self.container.start(*command).await_log("using epoll")
        eventually(lambda: self.passes("livenessProbe"), f"{self.name} is alive")

    def get(self, port, path):
        with contextlib.closing(HTTPConnection(self.address, self.port(port), timeout=5)) as http:
            http.request("GET", path)
            return http.getresponse().status

    def passes(self, probe):
        return self.get(**self.main[probe]["httpGet"]) == 200

    def await_ready(self):
        eventually(lambda: self.passes("readinessProbe"), f"{self.name} is ready")


class Release(contextlib.ExitStack):
    """The chart's pods. A hosts file stands in for DNS. The client's host has the node ports."""

    def __init__(self, image, network, root, values, secrets=None, client_security=None):
        super().__init__()
        self.image, self.network, self.root, self.secrets = image, network, root, secrets
        self.objects, self.client_security = render(values), client_security or {}
        self.free_hosts, self.hosts_file, self.names = iter(network.hosts), root / "hosts", {}
        self.hosts_file.write_text("127.0.0.1 localhost\n")
        sets = self.objects["StatefulSet"].values()
        self.pods = [Pod(self, one, i) for one in sets for i in range(one["spec"]["replicas"])]
        self.callback(lambda: [pod.container.kill() for pod in self.pods if pod.container])
        self.node_ports = []
        for service in self.objects["Service"].values():
            if service["spec"].get("type") == "NodePort":
                self._publish(service["spec"])

    def _publish(self, service):
        [port], [name] = service["ports"], service["selector"].values()
        [pod] = (pod for pod in self.pods if pod.name == name)
        outside = (self.network.addresses[CLIENT], port["nodePort"])
        self.enter_context(published(outside, lambda: (pod.address, pod.port(port["targetPort"]))))
        self.node_ports.append(f"{outside[0]}:{outside[1]}")

    def announce(self, pod):
        """Points the pod's name to its address."""
        self.names[pod.dns_name] = pod.address
        lines = [f"{address} {name}\n" for name, address in self.names.items()]
        self.hosts_file.write_text("127.0.0.1 localhost\n" + "".join(lines))

    def client(self, **settings):
        dotted = {name.replace("_", "."): value for name, value in settings.items()}
        return (
            {"bootstrap.servers": ",".join(self.node_ports)} | QUIET | self.client_security | dotted
        )
