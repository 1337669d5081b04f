"""Stands for a C compiler under Wine, and runs Linux's MinGW with the same arguments.

Wine can start a Linux program but not wait for it, so a file tells when it has ended.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def on_linux(argument: object) -> str:
    def drive(found: re.Match[str]) -> str:
        return f"{found[1]}{os.environ['DRIVES']}/{found[2].lower()}"

    return shlex.quote(re.sub(r"^(-I|)(\w:)", drive, str(argument)).replace("\\", "/"))


with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
    script, log, status = (Path(folder, name) for name in ("script", "log", "status"))
    command = " ".join(["x86_64-w64-mingw32-gcc-posix", *map(on_linux, sys.argv[1:])])
    ending = f"echo $? >{on_linux(script)}.end && mv {on_linux(script)}.end {on_linux(status)}"
    script.write_bytes(f"TMPDIR=/tmp {command} >{on_linux(log)} 2>&1\n{ending}\n".encode())
    subprocess.run(["start.exe", "/unix", "/bin/sh", shlex.split(on_linux(script))[0]], check=False)
    deadline = time.monotonic() + 300
    while not status.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    sys.stderr.buffer.write(log.read_bytes())
    sys.exit(int(status.read_bytes()))
