"""A directory that stands in for a host's /proc and /sys. As built, every check passes."""

import json
import re
import shutil
import subprocess

from cluster import PENSTOCK

GIB = 1 << 30
CPUFREQ = "sys/devices/system/cpu/cpufreq"
CLOCK = "sys/devices/system/clocksource/clocksource0"
HUGE_PAGES = "sys/kernel/mm/transparent_hugepage/enabled"
CARD = "sys/devices/pci0/nic"
QUEUE = "sys/block/nvme0n1/queue"
CGROUP = "sys/fs/cgroup/system.slice"
IRQS = range(41, 45)
CGROUP_V2 = "30 1 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw"
UNCHECKED_MEMINFO = """MemFree Buffers Cached SwapCached Active Inactive SwapFree Dirty Writeback
    Mapped Slab Committed_AS VmallocTotal VmallocUsed VmallocChunk"""


def limits(files=1048576, locked=8388608):
    return {
        "proc/self/limits": "Limit  Soft Limit  Hard Limit  Units\n"
        f"Max open files  1024  {files}  files\nMax locked memory  65536  {locked}  bytes"
    }


def memory(swap_kib=0, huge_pages=0):
    return {
        "proc/meminfo": "".join(f"{name}:  0 kB\n" for name in UNCHECKED_MEMINFO.split())
        + f"MemTotal:  67108864 kB\nSwapTotal:  {swap_kib} kB\n"
        f"HugePages_Total:  {huge_pages}\nHugePages_Free:  {huge_pages}\nHugepagesize:  2048 kB"
    }


def mounts(kind="xfs", flags="rw,noatime", options="rw", device="259:1", cgroups=CGROUP_V2):
    return {
        "proc/self/mountinfo": "1 0 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
        f"2 1 {device} / /data {flags} shared:2 - {kind} /dev/nvme0n1p1 {options}\n{cgroups}"
    }


def each_irq(name, cpus):
    return {f"proc/irq/{irq}/{name}": cpus for irq in IRQS}


HEALTHY = {
    **limits(),
    **memory(),
    **mounts(),
    "proc/sys/kernel/osrelease": "6.8.0-45-generic",
    "proc/sys/kernel/io_uring_disabled": 0,
    "proc/sys/kernel/numa_balancing": 0,
    "proc/sys/kernel/random/boot_id": "first-boot",
    "proc/sys/vm/zone_reclaim_mode": 0,
    "proc/sys/vm/swappiness": 60,
    "proc/sys/vm/dirty_background_bytes": 0,
    "proc/sys/vm/dirty_background_ratio": 5,
    "proc/sys/vm/dirty_bytes": 0,
    "proc/sys/vm/dirty_ratio": 20,
    "proc/sys/net/core/rmem_max": 212992,
    "proc/sys/net/core/wmem_max": 212992,
    "proc/sys/net/core/somaxconn": 4096,
    "proc/sys/net/ipv4/tcp_rmem": "4096\t131072\t6291456",
    "proc/sys/net/ipv4/tcp_wmem": "4096\t16384\t4194304",
    "proc/self/status": "Name:\tpenstock\nCpus_allowed_list:\t0-63",
    "proc/self/cgroup": "0::/system.slice/penstock.service",
    f"{CGROUP}/cpu.max": "max 100000",
    f"{CGROUP}/penstock.service/cpu.max": "max 100000",
    f"{CGROUP}/penstock.service/memory.max": "max",
    "sys/devices/system/cpu/online": "0-7",
    "sys/devices/system/node/online": "0-1",
    **{
        f"{CPUFREQ}/policy{cpu}/{name}": value
        for cpu in range(2)
        for name, value in [
            ("affected_cpus", cpu),
            ("scaling_governor", "performance"),
            ("scaling_available_governors", "performance powersave"),
        ]
    },
    f"{CLOCK}/current_clocksource": "tsc",
    f"{CLOCK}/available_clocksource": "tsc hpet acpi_pm",
    HUGE_PAGES: "always [madvise] never",
    "sys/block/nvme0n1/nvme0n1p1/partition": 1,
    f"{QUEUE}/scheduler": "[none] mq-deadline bfq",
    f"{QUEUE}/rotational": 0,
    f"{QUEUE}/read_ahead_kb": 1024,
    "sys/class/net/lo/operstate": "unknown",
    f"{CARD}/net/eth0/operstate": "up",
    **{f"{CARD}/net/eth0/queues/rx-{queue}/rps_cpus": "00,00000000" for queue in range(4)},
    **{f"{CARD}/msi_irqs/{irq}": "msix" for irq in [40, *IRQS]},
    "proc/interrupts": "  CPU0\n 40: 1 PCI-MSI eth0-config\n"
    + "".join(f" {irq}: 9 PCI-MSI eth0-TxRx-{irq}\n" for irq in IRQS),
    **each_irq("smp_affinity_list", "0-7"),
    **{f"proc/irq/{irq}/effective_affinity_list": irq % 8 for irq in IRQS},
    "dev/nvme0n1p1": "",
    "data/logs/meta.properties": "",
}
# Changes to HEALTHY that give `tune` work in each of its checks.
UNTUNED = {
    **memory(swap_kib=1 << 20),
    **each_irq("effective_affinity_list", 0),
    f"{CPUFREQ}/policy0/scaling_governor": "powersave",
    f"{CLOCK}/current_clocksource": "hpet",
    f"{QUEUE}/scheduler": "none mq-deadline [bfq]",
    f"{QUEUE}/read_ahead_kb": 128,
    HUGE_PAGES: "[always] madvise never",
    "proc/sys/kernel/numa_balancing": 1,
    "proc/sys/vm/zone_reclaim_mode": 1,
    "proc/sys/vm/dirty_background_ratio": 10,
    "proc/sys/vm/dirty_bytes": GIB,
    "proc/sys/net/core/somaxconn": 16,
    "proc/sys/net/ipv4/tcp_rmem": "4096\t87380\t262144",
    "sys/devices/system/cpu/online": "0-31",
}
LINKS = {
    "sys/dev/block/259:1": "../../block/nvme0n1/nvme0n1p1",
    "sys/class/block/nvme0n1p1": "../../block/nvme0n1/nvme0n1p1",
    "sys/class/net/eth0": "../../devices/pci0/nic/net/eth0",
    f"{CARD}/net/eth0/device": "../../../nic",
}


class FakeHost:
    def __init__(self, directory):
        self.root = directory / "root"
        self.properties = directory / "doctor.properties"
        self.put(HEALTHY)
        for path, target in LINKS.items():
            self.link(path, target)
        self.configure({})

    def put(self, files):
        """Writes files under the root. A value of None removes a file or a directory."""
        for name, content in files.items():
            path = self.root / name
            if content is None:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(f"{content}\n")

    def link(self, name, target):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.symlink_to(target)

    def configure(self, settings):
        settings = {
            "process.roles": "broker",
            "node.id": 1,
            "controller.quorum.voters": "2@127.0.0.1:9093",
            "controller.listener.names": "CONTROLLER",
            "log.dirs": "/data/logs",
            **settings,
        }
        self.properties.write_text("".join(f"{k}={v}\n" for k, v in settings.items()))

    def values(self):
        """The value of each file in /proc and /sys. The value of `a [b] c` is `b`."""
        paths = (path for top in ["proc", "sys"] for path in (self.root / top).rglob("*"))
        return {
            f"/{path.relative_to(self.root)}": re.sub(r".*\[(.*)\].*", r"\1", " ".join(words))
            for path in paths
            if path.is_file() and (words := path.read_text().split())
        }

    def run(self, command, *flags, launcher=()):
        """Every command gets --root, so that none can change the real host."""
        line = [*launcher, PENSTOCK, command, "--root", self.root, *map(str, flags)]
        return subprocess.run(line, capture_output=True, text=True, timeout=60)

    def json(self, command, *flags):
        result = self.run(command, self.properties, "--json", *flags)
        assert (result.returncode, result.stderr) == (0, ""), result
        return json.loads(result.stdout)

    def refusal(self, command, *flags, **options):
        result = self.run(command, *flags, **options)
        assert result.returncode == 1 and result.stderr.startswith("error: "), result
        return result.stderr
