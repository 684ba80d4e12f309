"""Runs the shell blocks of docs/security.md, with only their ports changed."""

import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

from cluster import PENSTOCK, REPOSITORY, free_ports

GUIDE = REPOSITORY / "docs/security.md"
PORT = re.compile(r"\b[123]909[23]\b")


def test_the_guide_secures_a_cluster(tmp_path):
    script = "".join(re.findall(r"^```sh\n(.*?)^```$", GUIDE.read_text(), re.M | re.S))
    ports = dict(zip(set(PORT.findall(script)), free_ports(6), strict=True))
    script = PORT.sub(lambda port: str(ports[port[0]]), script)
    with subprocess.Popen(
        ["bash", "-euo", "pipefail", "-c", script],
        cwd=tmp_path,
        env={"PATH": f"{Path(PENSTOCK).parent}:{os.environ['PATH']}"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as shell:
        try:
            out, err = shell.communicate(timeout=200)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    assert shell.returncode == 0, err
    assert out.splitlines()[-2:] == ["2 apples", "Refused, as it should be."]
    assert "warning" not in err and "topic payroll: the ACLs do not allow" in err
    logs = "".join(path.read_text() for path in tmp_path.glob("*.log"))
    assert not any(path.read_text().strip() in logs for path in tmp_path.glob("*.password"))
