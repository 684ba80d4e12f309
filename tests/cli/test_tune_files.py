"""`penstock tune --output-dir`, always under --root and into a temporary directory."""

import re
import shlex
import shutil
import subprocess

import pytest

from fake_host import CARD, IRQS, QUEUE, UNTUNED, FakeHost

SYSCTL = "sysctl.d/99-penstock.conf"
RULES = "udev/rules.d/99-penstock.rules"
UNIT = "systemd/system/penstock-tune.service"
DISK = 'ACTION=="add|change", SUBSYSTEM=="block", ENV{DEVTYPE}=="disk"'
NET = 'ACTION=="add|move", SUBSYSTEM=="net", DRIVERS=="?*"'
WWID = "sys/block/nvme0n1/wwid"
ETH0 = f"{CARD}/net/eth0"


@pytest.fixture
def host(tmp_path):
    host = FakeHost(tmp_path)
    host.put(UNTUNED)
    host.put({WWID: "eui.0025", f"{ETH0}/address": "0c:42:a1:00:00:01"})
    host.put({f"{ETH0}/addr_assign_type": 0})
    for irq in IRQS:
        (host.root / f"proc/irq/{irq}/eth0-TxRx-{irq - IRQS[0]}").mkdir()
    return host


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def texts(directory):
    return {name: (directory / name).read_text() for name in [SYSCTL, RULES, UNIT]}


def settings(path):
    return [line for line in path.read_text().splitlines() if line and line[0] != "#"]


def boot(host, unit):
    """Runs the unit's commands as systemd would, with their paths moved into the fake host."""
    for line in settings(unit):
        if line.startswith("ExecStart=-"):
            shell, flag, script = shlex.split(line.removeprefix("ExecStart=-"))
            script = re.sub(r"([%$])\1", r"\1", script)
            assert script.count(" | tee /") == 1
            script = script.replace(" | tee /", " | tee ./")
            subprocess.run([shell, flag, script], cwd=host.root, check=True, capture_output=True)


def test_each_change_goes_to_the_file_that_suits_it_and_no_setting_changes(host, out):
    before, result = host.values(), host.json("tune", "--output-dir", out)
    assert result["files"] == [str(out / name) for name in [SYSCTL, RULES, UNIT]]
    assert result["warnings"] == [] and host.values() == before
    assert {(out / name).stat().st_mode & 0o777 for name in texts(out)} == {0o644}
    assert settings(out / SYSCTL) == [
        f"{change['path'].removeprefix('/proc/sys/').replace('/', '.')} = {change['to']}"
        for change in result["changes"]
        if change["path"].startswith("/proc/sys/")
    ]
    card = f'{NET}, ATTR{{address}}=="0c:42:a1:00:00:01"'
    assert settings(out / RULES) == [
        f'{DISK}, ATTR{{wwid}}=="eui.0025", ATTR{{queue/scheduler}}="none"',
        f'{DISK}, ATTR{{wwid}}=="eui.0025", ATTR{{queue/read_ahead_kb}}="1024"',
        *(f'{card}, ATTR{{queues/rx-{queue}/rps_cpus}}="00,ffffffff"' for queue in range(4)),
    ]
    shown = host.run("tune", host.properties, "--output-dir", out).stdout
    assert f"{out / RULES} /etc/{RULES}" in shown and "systemctl enable penstock-tune" in shown


def test_the_unit_makes_the_other_changes_after_interrupts_are_renumbered(host, out):
    odd = 'it\'s "%n" ${HOME} `x` \\ *'
    (host.root / "proc/irq/41/eth0-TxRx-0").rename(host.root / "proc/irq/41" / odd)
    changes = host.json("tune", "--output-dir", out)["changes"]
    for irq in IRQS:
        (host.root / f"proc/irq/{irq}").rename(host.root / f"proc/irq/1{irq}")
    before = host.values()
    boot(host, out / UNIT)
    assert dict(host.values().items() - before.items()) == {
        change["path"].replace("/irq/", "/irq/1"): change["to"]
        for change in changes
        if change["id"] in ["cpu-governor", "clock-source", "huge-pages", "irq-affinity"]
    }


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_unit(host, out):
    host.json("tune", "--output-dir", out)
    line = ["systemd-analyze", "verify", "--man=no", out / UNIT]
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode == 0 and "penstock-tune" not in result.stderr, result


def test_changes_that_are_already_applied_are_written_too(host, out, tmp_path):
    host.json("tune", "--output-dir", out)
    host.json("tune", "--apply", "--output-dir", tmp_path / "with")
    assert host.json("tune", "--output-dir", tmp_path / "after")["changes"] == []
    for name in texts(out):
        for other in ["with", "after"]:
            assert sorted(settings(tmp_path / other / name)) == sorted(settings(out / name))


def test_a_run_after_a_reboot_keeps_the_installed_settings_and_edits(host, out):
    etc = host.root / "etc"
    host.json("tune", "--apply", "--output-dir", etc)
    with (etc / SYSCTL).open("a") as file:
        file.write("vm.max_map_count = 1000000\n")
    installed = texts(etc)
    host.put({"proc/sys/kernel/random/boot_id": "second-boot"})
    host.json("tune", "--output-dir", out)
    assert texts(out) == installed

    host.configure({"socket.listen.backlog.size": 9000})
    host.json("tune", "--output-dir", out)
    raised = installed[SYSCTL].replace("somaxconn = 4096", "somaxconn = 9000")
    assert texts(out) == installed | {SYSCTL: raised} != installed
    assert f"{etc / UNIT} still applies" in host.run("tune", "--revert").stdout


def test_a_device_is_matched_by_the_best_id_that_it_has(host, tmp_path):
    def written(files):
        host.put(files)
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        warnings = host.json("tune", "--output-dir", tmp_path / "out")["warnings"]
        return (tmp_path / "out" / RULES).read_text(), warnings

    rules, warnings = written({WWID: None, f"{ETH0}/addr_assign_type": 1})
    assert 'KERNEL=="nvme0n1"' in rules and 'KERNEL=="eth0"' in rules
    assert sorted(warning.split()[0] for warning in warnings) == ["eth0", "nvme0n1"]
    rules, warnings = written(
        {f"{QUEUE}/../serial": 'a", RUN+="b|*\nc\\', f"{ETH0}/bonding_slave/perm_hwaddr": "0c:01"}
    )
    assert 'ATTR{serial}=="a?, RUN+=?b???c?"' in rules and 'ATTR{address}=="0c:01"' in rules
    assert warnings == []


def test_what_may_not_hold_after_a_reboot_is_a_warning(host, out):
    (host.root / "proc/irq/41/eth0-TxRx-0").rmdir()
    (host.root / "proc/irq/43/eth0-TxRx-2").rename(host.root / "proc/irq/43/eth0-TxRx-1")
    host.put({"etc/sysctl.conf": "vm/swappiness=30\nnet.core.somaxconn = 4096"})
    host.put({"etc/sysctl.d/10-early.conf": "vm.swappiness=40"})
    host.link("etc/sysctl.d/99-sysctl.conf", "../sysctl.conf")
    warnings = host.json("tune", "--output-dir", out)["warnings"]
    assert warnings[0] == "/etc/sysctl.conf is read later, and sets vm.swappiness to 30"
    assert [warning.split("/")[3] for warning in warnings[1:]] == ["41", "42", "43"]
    assert (out / UNIT).read_text().count("smp_affinity_list") == 1


def test_a_tuned_host_gets_no_files(tmp_path, out):
    assert FakeHost(tmp_path).json("tune", "--output-dir", out)["files"] == []
    assert not out.exists()


def test_a_foreign_file_or_a_bad_directory_is_named_and_nothing_is_written(host, out):
    (out / UNIT).parent.mkdir(parents=True)
    (out / UNIT).write_text("[Unit]\n")
    assert f"{out / UNIT} was not written by tune" in host.refusal("tune", "--output-dir", out)
    assert (out / UNIT).read_text() == "[Unit]\n" and not (out / SYSCTL).exists()
    assert "Not a directory" in host.refusal("tune", "--output-dir", out / UNIT)
    assert "cannot be used with" in host.refusal("tune", "--revert", "--output-dir", out)
