"""Runs a command under a container's seccomp profile. A call that it does not list is fatal.

Usage: under_seccomp.py PROFILE COMMAND...
"""

import ctypes
import json
import os
import sys
from pathlib import Path

KILL_PROCESS, ALLOW = ctypes.c_uint32(0x8000_0000), ctypes.c_uint32(0x7FFF_0000)
# Some libseccomp releases cannot name these calls. x86-64 and arm64 share the numbers.
NUMBERS = {"cachestat": 451}

if __name__ == "__main__":
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(library.seccomp_init(KILL_PROCESS))
    for group in json.loads(Path(sys.argv[1]).read_text())["syscalls"]:
        for name in group["names"]:
            number = NUMBERS.get(name) or library.seccomp_syscall_resolve_name(name.encode())
            assert number != -1, f"{name} is no system call"
            library.seccomp_rule_add(rules, ALLOW, number, 0)
    assert library.seccomp_load(rules) == 0
    os.execv(sys.argv[2], sys.argv[2:])
