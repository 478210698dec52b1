"""What commands and servers answered, in a form that two versions of Sledger can be compared by."""

import csv
from collections import defaultdict

# Sentences may be reworded. Hashes and numbers of transactions follow from fees, and from who sent first.
UNCOMPARED = {"arithmetic", "block", "description", "detail", "error", "problem", "transaction"}
EVERYTHING = "*"


class Answers:
    """`values` has each answer by its question, and `names` is a surface of the names in them."""

    def __init__(self):
        self.values, self.names = {}, defaultdict(dict)

    def keep(self, question, status, answer, varies=()):
        while question in self.values:
            question += " again"
        kept = None if EVERYTHING in varies else _without(answer, UNCOMPARED.union(varies))
        self.values[question] = {"status": status, "answer": kept}

    def name(self, kind, owner, answer):
        self.names[kind][owner] = sorted({*self.names[kind].get(owner, ()), *_keys(answer)})


def differences(released, today, path=""):
    """Each value that has changed. The surface's guard sees to keys that are gone, and new keys are free."""
    if isinstance(released, dict) and isinstance(today, dict):
        for key in released.keys() & today.keys():
            yield from differences(released[key], today[key], f"{path}.{key}" if path else key)
    elif isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        for index, pair in enumerate(zip(released, today, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    elif all(isinstance(each, str) and each.startswith("\ufeff") for each in (released, today)):
        # A CSV file may gain columns too.
        yield from differences(*(list(csv.DictReader(each.splitlines())) for each in (released, today)), path)
    elif released != today:
        yield f"{path}: was {released!r:.600}, is {today!r:.600}"


def _without(value, keys):
    if isinstance(value, list):
        return [_without(each, keys) for each in value]
    if not isinstance(value, dict):
        return value
    kept = {key: _without(each, keys) for key, each in value.items() if key not in keys}
    # Checks may be added and reordered.
    if isinstance(checks := kept.get("checks"), list):
        kept["checks"] = {check["name"]: check["status"] for check in checks}
    return kept


def _keys(value, prefix=""):
    if isinstance(value, list):
        for each in value:
            yield from _keys(each, prefix)
    elif isinstance(value, dict):
        if prefix.endswith("checks."):
            yield f"{prefix}name.{value['name']}"
        for key, each in value.items():
            yield prefix + key
            yield from _keys(each, f"{prefix}{key}.")
