"""`penstock tune`, always under --root: no test may change the real host."""

import fcntl
import json
import os

import pytest

from fake_host import UNTUNED, FakeHost, limits

SWAPPINESS = "proc/sys/vm/swappiness"
STATE = "var/lib/penstock-tune/state.json"
# Root heeds a file's mode only once it has lost its capabilities.
UNPRIVILEGED = [] if os.geteuid() else ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]


@pytest.fixture
def host(tmp_path):
    host = FakeHost(tmp_path)
    host.put(UNTUNED)
    return host


@pytest.fixture
def outside(tmp_path):
    """A directory beside the root, which must come through untouched."""
    directory = tmp_path / "outside"
    directory.mkdir()
    (directory / "file").write_text("60\n")
    yield directory
    assert {path.name: path.read_text() for path in directory.iterdir()} == {"file": "60\n"}


def originals(host):
    return json.loads((host.root / STATE).read_text())["originals"]


def failures(result):
    assert result.returncode == 1, result
    changes = json.loads(result.stdout)["changes"]
    return {change["path"]: change["error"] for change in changes if change["status"] == "failed"}


def test_a_plan_is_what_doctor_can_have_fixed_and_changes_nothing(host):
    host.put(limits(files=1024))
    before, plan = host.values(), host.json("tune")
    findings = host.json("doctor")["findings"]
    assert {c["id"] for c in plan["changes"]} == {f["id"] for f in findings} - {"open-files"}
    assert (plan["action"], {c["status"] for c in plan["changes"]}) == ("plan", {"planned"})

    shown = host.run("tune", host.properties).stdout
    rows = [line.split() for line in shown.splitlines()]
    assert ["swap", f"/{SWAPPINESS}", "60", "1", "planned"] in rows
    assert "reboot" in shown and f"--apply {host.properties} --root {host.root}" in shown
    assert host.values() == before and not (host.root / "var").exists()


def test_apply_satisfies_doctor_and_revert_restores_everything(host):
    before, plan = host.values(), host.json("tune")["changes"]
    applied = host.json("tune", "--apply")
    assert applied["changes"] == [change | {"status": "changed"} for change in plan]
    assert applied["state_file"] == str(host.root / STATE)
    assert originals(host) == {change["path"]: change["from"] for change in plan}
    assert sum(host.values()[path] != value for path, value in before.items()) == len(plan)
    assert host.json("doctor")["findings"] == [] == host.json("tune", "--apply")["changes"]

    assert f"Restored {len(plan)} settings" in host.run("tune", "--revert").stdout
    assert host.values() == before and not (host.root / STATE).exists()
    assert "Nothing to restore" in host.run("tune", "--revert").stdout


def test_a_second_apply_keeps_the_first_originals_and_adds_new_ones(host):
    before = host.values()
    assert "do not survive a reboot" in host.run("tune", "--apply").stdout
    host.put({SWAPPINESS: 30})
    changes = host.json("tune", "--apply")["changes"]
    assert {c["id"]: c["from"] for c in changes} == {
        "swap": "30",
        "io-scheduler": "bfq",
        "read-ahead": "128",
    }
    host.json("tune", "--revert")
    assert host.values() == before


def test_a_reboot_voids_the_saved_values(host):
    host.json("tune", "--apply")
    host.put({"proc/sys/kernel/random/boot_id": "second-boot", SWAPPINESS: 30})
    host.json("tune", "--apply")
    assert originals(host) == {f"/{SWAPPINESS}": "30"}
    host.put({"proc/sys/kernel/random/boot_id": "third-boot"})
    assert host.json("tune", "--revert")["changes"] == []
    assert host.values()[f"/{SWAPPINESS}"] == "1"


def test_a_change_that_fails_stops_no_other(host):
    (host.root / SWAPPINESS).chmod(0o444)
    result = host.run("tune", host.properties, "--apply", "--json", launcher=UNPRIVILEGED)
    assert failures(result) == {f"/{SWAPPINESS}": "permission denied. Run it as root"}
    assert result.stderr.startswith("error: 1 of ") and f"/{SWAPPINESS}" not in originals(host)
    assert [finding["id"] for finding in host.json("doctor")["findings"]] == ["swap"]


def test_a_value_that_cannot_be_restored_stays_saved(host):
    host.json("tune", "--apply")
    (host.root / SWAPPINESS).chmod(0o444)
    host.put({"proc/irq/41": None})
    result = host.run("tune", "--revert", launcher=UNPRIVILEGED)
    assert result.returncode == 1 and "FAILED: permission denied" in result.stdout
    assert "unneeded" in result.stdout and originals(host) == {f"/{SWAPPINESS}": "60"}
    (host.root / SWAPPINESS).chmod(0o644)
    assert [change["to"] for change in host.json("tune", "--revert")["changes"]] == ["60"]


def test_nothing_changes_unless_the_old_values_can_be_saved(host):
    before, directory = host.values(), (host.root / STATE).parent
    directory.mkdir(parents=True)
    directory.chmod(0o555)
    complaint = host.refusal("tune", "--apply", launcher=UNPRIVILEGED)
    assert "nothing was changed" in complaint and f"{STATE}: permission denied" in complaint
    directory.chmod(0o755)

    held = os.open(directory, os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_EX)
    assert "is running" in host.refusal("tune", "--apply")
    os.close(held)
    assert "cannot be used with" in host.refusal("tune", "--apply", "--revert")
    assert host.values() == before


@pytest.mark.parametrize(
    "state, words",
    [
        ('{"version": 1, "orig', "damaged"),
        ('{"version": 1, "originals": 7}', "damaged"),
        ('{"version": 2}', "version 2"),
        ('{"version": 1, "originals": {"/proc/meminfo": "1"}}', "never changes"),
        ('{"version": 1, "originals": {"/../outside/file": "1"}}', "never changes"),
    ],
)
def test_a_state_file_that_is_not_ours_is_refused_and_kept(host, outside, state, words):
    host.put({STATE: state})
    before = host.values()
    assert words in host.refusal("tune", "--apply") and words in host.refusal("tune", "--revert")
    assert host.values() == before and (host.root / STATE).read_text() == f"{state}\n"


@pytest.mark.parametrize("is_relative", [False, True])
@pytest.mark.parametrize(
    "link, target", [(SWAPPINESS, "file"), (STATE, "file"), (f"{STATE}.new", "new"), ("var", "")]
)
def test_no_link_leads_out_of_the_root(host, outside, link, target, is_relative):
    if link == SWAPPINESS:
        host.put({STATE: json.dumps({"version": 1, "originals": {f"/{SWAPPINESS}": "7"}})})
    target = outside / target
    host.link(link, os.path.relpath(target, (host.root / link).parent) if is_relative else target)
    for flag in ["--apply", "--revert"]:
        result = host.run("tune", flag)
        assert result.returncode == (link == "var" and flag == "--apply"), result
        assert os.listdir(outside) == ["file"] and (outside / "file").read_text() == "60\n"


def test_a_hard_link_is_not_written_through(host, outside):
    host.put({SWAPPINESS: None})
    os.link(outside / "file", host.root / SWAPPINESS)
    assert "hard link" in failures(host.run("tune", "--apply", "--json"))[f"/{SWAPPINESS}"]
