"""Reads what `sledger verify --json` prints."""


def statuses(report):
    return {check["name"]: check["status"] for check in report["checks"]}


def failures(report):
    return {name for name, status in statuses(report).items() if status == "failed"}
