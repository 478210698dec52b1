"""Runs commands in a process that the kernel stops if it takes much memory or CPU time."""

import io
import json
import re
import resource
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from sledger.cli import main


def each_command():
    """Runs in a fork, which has done its imports. It may take 200 MB and 28 seconds more."""
    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    for kind, most in ((resource.RLIMIT_DATA, used + 200 * 2**20), (resource.RLIMIT_CPU, 28)):
        resource.setrlimit(kind, (most, most))
    for words in json.loads(sys.argv[1]):
        sys.argv, out, err = ["sledger", *words], io.StringIO(), io.StringIO()
        try:
            with redirect_stdout(out), redirect_stderr(err):
                main()
        except SystemExit as ending:
            print(json.dumps([ending.code, err.getvalue() or out.getvalue()]))
