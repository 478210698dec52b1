"""A launcher with no virtual machine: a workspace is a folder, and its shell is the host's `sh`, in there.

Usage: scripted.py SETTINGS.json VERB [NAME]. See docs/reference/launchers.md for the verbs.
"""

import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path


def status(settings, data):
    workspaces = []
    for path in sorted(data.glob("*/specification.json")):
        with suppress(FileNotFoundError):
            gpus, running = json.loads(path.read_text())["gpus"], not path.with_name("down").exists()
            workspaces.append({"name": path.parent.name, "gpus": gpus, "running": running})
    inventory = {"version": 1, "gpus": [0, 1, 2, 3], "simulated": True, "workspaces": workspaces}
    print(
        json.dumps(
            inventory | {"images": settings["images"], "problems": settings["problems"]} | settings["host"]
        )
    )


def start(settings, data, name):
    wanted = json.load(sys.stdin)
    if (data / name / "wrecked").exists():
        sys.exit("The guest's disk does not boot.")
    (data / name / "down").unlink(missing_ok=True)
    (data / name).mkdir(parents=True, exist_ok=True)
    (data / name / "draft").write_text(json.dumps(wanted))
    (data / name / "draft").replace(data / name / "specification.json")
    guest = {"gpus": len(wanted["gpus"]), "cores": wanted["cores"], "memoryMib": wanted["memoryMib"]}
    print(json.dumps(guest | settings["guest"]))


def shell(_settings, data, name):
    if not (data / name).is_dir():
        sys.exit(255)
    os.chdir(data / name)
    # Python ignores SIGPIPE, and a program that it becomes would too.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execve("/bin/sh", ["sh"], {"PATH": os.defpath, "HOME": str(data / name)})


def stop(_settings, data, name):
    shutil.rmtree(data / name, ignore_errors=True)
    data.with_name(f"{name}.destroyed").touch()


if __name__ == "__main__":
    path, verb, *name = sys.argv[1:]
    verbs = {"status": status, "start": start, "shell": shell, "stop": stop}
    settings = json.loads(Path(path).read_text())
    if verb in settings["failing"]:
        sys.exit(f"It cannot {verb} now.")
    verbs[verb](settings, Path(path).with_name("workspaces"), *name)
