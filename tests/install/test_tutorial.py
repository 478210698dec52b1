"""The tutorial, typed line by line into one real shell. Only its ports are changed."""

import json
import os
import re
import signal
import subprocess
from contextlib import suppress

from tests.support.docs import code_block
from tests.support.guides import follow, missing_lines, shown_steps
from tests.support.programs import BIN, reserved_port, wait_for


class Shell:
    def __init__(self, folder):
        self._log = folder / "terminal.log"
        environment = {"PATH": f"{BIN}:{os.defpath}", "HOME": str(folder)}
        with self._log.open("w") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "text": True}
            self.bash = subprocess.Popen(["bash"], cwd=folder, env=environment, process_group=0, **streams)

    def type(self, line, shown=""):
        """Like a reader, it waits for what the page shows, since some commands run in the background."""
        start = len(self._log.read_text())
        self.bash.stdin.write(f"{{ {line}\n}} </dev/null; echo status=$?\n")
        self.bash.stdin.flush()

        def printed():
            return self._log.read_text()[start:]

        status = wait_for(lambda: re.search(r"(?m)^status=(\d+)$", printed()), line, 300)[1]
        with suppress(TimeoutError):
            wait_for(lambda: "&" not in line or not missing_lines(printed(), shown.splitlines()), line)
        assert missing_lines(printed(), shown.splitlines()) == [], f"{line}\n{printed()}"
        return int(status), printed()


def test_tutorial__from_nothing__reaches_a_verified_hour_and_a_paid_owner(tmp_path):
    shell = Shell(tmp_path)
    with reserved_port() as chain, reserved_port() as custodian:
        ports = {
            "rehearsal start": f"rehearsal start --port {chain}",
            "--holders": f"--url https://127.0.0.1:{custodian} --monitor 127.0.0.1:0 --holders",
            ":8545": f":{chain}",
            ":8710": f":{custodian}",
        }
        try:
            for step in shown_steps("tutorial.md", "console"):
                line, shown = (re.sub("|".join(ports), lambda found: ports[found[0]], text) for text in step)
                if "rehearsal stop" in line:
                    follow("README.md", shell.type, {"IAD-4": "IAD-4"})
                assert shell.type(line, shown)[0] == ("verify forged" in line), line
        finally:
            os.killpg(shell.bash.pid, signal.SIGKILL)
            shell.bash.communicate()
            subprocess.run(
                [BIN / "sledger", "rehearsal", "stop", tmp_path / "rehearsal"], capture_output=True
            )

    shown = json.loads(code_block("README.md", "machineId"))
    record = json.loads((tmp_path / "rehearsal/bundles/IAD-4/2026-09-30T23/CR-01.json").read_text())
    assert {key for key in shown if shown[key] != record[key]} == {"tenantRef", "signature"}
