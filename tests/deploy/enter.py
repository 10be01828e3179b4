"""Becomes a command that has a root folder of its own, and no privileges. sandbox.py starts it."""

import ctypes
import errno
import json
import os
import shutil
import sys
from pathlib import Path

MS_RDONLY, MS_REMOUNT, MS_BIND, MS_REC, MS_PRIVATE = 1, 1 << 5, 1 << 12, 1 << 14, 1 << 18
SCMP_ACT_ERRNO, SCMP_ACT_ALLOW = 0x50000, 0x7FFF0000
libc = ctypes.CDLL(None, use_errno=True)


def mount(source, target, flags):
    if libc.mount(os.fsencode(source), os.fsencode(target), None, ctypes.c_ulong(flags), None):
        raise OSError(ctypes.get_errno(), f"cannot mount {source} on {target}")


def allow_only(library, calls):
    """Others fail with EPERM, as under systemd's SystemCallFilter."""
    library.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(library.seccomp_init(SCMP_ACT_ERRNO | errno.EPERM))
    for name in calls:
        if (number := library.seccomp_syscall_resolve_name(name.encode())) >= 0:
            library.seccomp_rule_add(rules, SCMP_ACT_ALLOW, number, 0)
    if library.seccomp_load(rules):
        raise OSError("cannot load the filter")


def main():
    plan = json.loads(Path(sys.argv[1]).read_text())
    root = Path(plan["root"])
    os.unshare(os.CLONE_NEWNS)
    mount("none", "/", MS_REC | MS_PRIVATE)
    os.umask(0o022)
    for target, (source, writable) in sorted(plan["mounts"].items()):
        point = root / target.lstrip("/")
        if not point.exists():
            point.parent.mkdir(parents=True, exist_ok=True)
            point.mkdir() if Path(source).is_dir() else point.touch()
        mount(source, point, MS_BIND | MS_REC)
        if not writable:
            mount("none", point, MS_BIND | MS_REMOUNT | MS_RDONLY)
    seccomp = ctypes.CDLL("libseccomp.so.2") if plan["calls"] else None
    os.chroot(root)
    os.chdir("/")
    os.setgroups([])
    os.setgid(plan["gid"])
    os.setuid(plan["uid"])
    if seccomp:
        allow_only(seccomp, plan["calls"])
    command, env = plan["command"], plan["env"]
    os.execve(shutil.which(command[0], path=env["PATH"]) or command[0], command, env)


if __name__ == "__main__":
    main()
