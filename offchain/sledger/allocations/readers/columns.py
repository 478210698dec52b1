"""Which of a file's columns is which, and so what kind of file it is."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fractions import Fraction

from sledger.allocations.facts import label_key
from sledger.allocations.readers.values import label_name
from sledger.errors import InputError
from sledger.system.tables import MOST_COLUMNS, column_key

METER_COLUMNS = {
    "gpu": "gpu",
    "vcpu": "vcpu",
    "memory_gib": "memory",
    "storage_gib": "storage",
    "public_ips": "public_ip",
}

_SHAPE, _NAMES = (*METER_COLUMNS, "gpu_profile"), ("name", "machine")
# For each kind, the columns that it needs and those that it may have.
_KINDS = {
    "events": (("event", "time"), ("resource_id", "basis", "tenant", *_NAMES, *_SHAPE)),
    "intervals": (("resource_id", "tenant", "start", "end"), ("basis", *_NAMES, *_SHAPE)),
    "quantities": (
        ("resource_id", "tenant", "start", "end", "meter", "quantity"),
        ("basis", "profile", "unit", *_NAMES),
    ),
    "sacct": (
        ("job_id", "account", "start", "end", "alloc_tres"),
        ("state", "cluster", "node_list", "suspended", "elapsed"),
    ),
}
# Columns that are carried as labels without being named.
_LABELS = ("project", "costcentre")
_LABELS_OF_JOBS = ("user", "partition", "qos", "wckey")
_KNOWN = {column_key(name): name for needed, optional in _KINDS.values() for name in (*needed, *optional)}
_ALIASES = {
    "type": "event",
    "timestamp": "time",
    "gpus": "gpu",
    "vcpus": "vcpu",
    "publicip": "public_ips",
    "resourcename": "name",
    "machineid": "machine",
    "jobidraw": "job_id",
    "elapsedraw": "elapsed",
}
# A column that starts so and is not read may well be the one that is lacking.
_STEMS = {
    "memory_gib": ("mem", "ram"),
    "storage_gib": ("storage", "disk"),
    "vcpu": ("cpu", "vcpu"),
    "gpu": ("numgpu", "gpucount"),
    "gpu_profile": ("profile", "gputype", "gpumodel", "migprofile"),
    "end": ("end", "finish", "stop", "delet"),
}


@dataclass(frozen=True)
class Layout:
    kind: str
    positions: dict[str, int]
    labels: dict[str, int]
    ignored: list[str]


class Columns:
    """`mapping` names or numbers a column, and may divide it: {"memory_gib": "mem_mib/1024"}.

    With "-", it says that the file has no such column. `labels` gives the columns of more labels, by name.
    """

    def __init__(self, mapping: Mapping[str, str], given: Sequence[str], labels: Mapping[str, str]) -> None:
        self._given, self._labels = given, labels
        self.sources: dict[str, str] = {}
        self._absent: set[str] = set()
        self.divisors: dict[str, Fraction] = {}
        for ours, theirs in mapping.items():
            if column_key(ours) not in _KNOWN:
                raise InputError(
                    f"--map: there is no column {ours!r}. "
                    f"Write OURS=YOURS, with one of {', '.join(_KNOWN.values())}."
                )
            name = _KNOWN[column_key(ours)]
            if divided := name in (*METER_COLUMNS, "quantity") and re.fullmatch(
                r"(.+)/([1-9][0-9]{0,17})", theirs
            ):
                theirs, self.divisors[name] = divided[1], Fraction(divided[2])
            if theirs.strip() == "-":
                self._absent.add(name)
            else:
                self.sources[name] = theirs.strip()
        self.is_headless = bool(self.sources) and all(source.isdecimal() for source in self.sources.values())

    def is_header(self, cells: Sequence[str]) -> bool:
        if self.is_headless:
            return len(cells) >= max(2, *map(int, self.sources.values()))
        return len(self._find(cells)) >= 2 and not any(
            re.search(r"[0-9]:[0-9]{2}|^[0-9]+$", cell) for cell in cells
        )

    def layout(self, header: Sequence[str], *, exact: bool = True) -> Layout:
        """Raises ValueError. Unless it is `exact`, as for a JSON object, columns may be left out."""
        if (columns := sum(map(bool, header))) > MOST_COLUMNS:
            raise ValueError(f"it has {columns:,} columns; keep at most {MOST_COLUMNS:,}")
        found = self._find(header)
        if "job_id" in found and "resource_id" not in found:
            kind = "sacct"
        elif "start" not in found and found.keys() & {"event", "time"}:
            kind = "events"
        else:
            kind = "quantities" if found.keys() >= {"meter", "quantity"} else "intervals"
        needed, optional = _KINDS[kind]
        if kind == "sacct" and "tenant" in self.sources:
            found["account"] = found.get("tenant", [])
        positions = {name: found[name][0] for name in (*needed, *optional) if found.get(name)}
        unread = {at: cell for at, cell in enumerate(header) if cell and at not in positions.values()}
        labels = self._find_labels(header, {} if self.is_headless else unread, kind, exact=exact)
        ignored = (
            [] if self.is_headless else [cell for at, cell in unread.items() if at not in labels.values()]
        )

        if exact and (lost := [source for name, source in self.sources.items() if name not in found]):
            raise ValueError(
                f"--map names {lost[0]!r}, and there is no such column; it has {list(header)[:30]}"
            )
        for name in positions:
            if len(found[name]) > 1:
                raise ValueError(f"it has the column {name} twice; keep one")
        for name in (*needed, *optional):
            if (
                name not in (*positions, *self._absent)
                and kind != "sacct"
                and (near := _likely(name, ignored))
            ):
                raise ValueError(
                    f"it has no column {name}, but {near!r} looks like it; give --map {name}={near} to read "
                    f"that (add /N to divide it by N), or --map {name}=- to ignore it"
                )
        excused = (
            *self._given,
            *self._absent,
            *(() if exact else ("end",)),
            *(["account"] if "tenant" in self._given else []),
        )
        if missing := [name for name in needed if name not in positions and name not in excused]:
            cure = (
                "run sacct with -D -o Cluster,JobID,Account,State,Start,End,Suspended,NodeList,AllocTRES"
                if kind == "sacct"
                else f"add it, or give --map {missing[0]}=YOURS"
            )
            raise ValueError(f"it is read as {kind}, and has no column {', '.join(missing)}; {cure}")
        return Layout(kind, positions, labels, ignored)

    def _find_labels(
        self, header: Sequence[str], unread: Mapping[int, str], kind: str, *, exact: bool
    ) -> dict[str, int]:
        found = {}
        for at, cell in unread.items():
            if prefixed := re.fullmatch(r"(?i)label[:._ -]+(.+)", cell):
                found[prefixed[1]] = at
            elif label_key(cell) in (*_LABELS, *(_LABELS_OF_JOBS if kind == "sacct" else ())):
                found[cell] = at
        keys = [str(at) if self.is_headless else column_key(cell) for at, cell in enumerate(header, 1)]
        for name, source in self._labels.items():
            if column_key(source) in keys:
                found[name] = keys.index(column_key(source))
            elif exact:
                raise ValueError(f"--label names {source!r}, and there is no such column")
        return {label_name(name): at for name, at in found.items()}

    def _find(self, header: Sequence[str]) -> dict[str, list[int]]:
        if self.is_headless:
            return {
                name: [int(source) - 1]
                for name, source in self.sources.items()
                if 0 < int(source) <= len(header)
            }
        keys = list(map(column_key, header))
        mapped = {name: column_key(source) for name, source in self.sources.items()}
        found: dict[str, list[int]] = {}
        for name, source in mapped.items():
            if source in keys:
                found[name] = [at for at, key in enumerate(keys) if key == source]
        for names in (_KNOWN, _ALIASES):
            taken = {*mapped, *found, *self._absent}
            for at, key in enumerate(keys):
                if key in names and names[key] not in taken and key not in mapped.values():
                    found.setdefault(names[key], []).append(at)
        return found


def _likely(name: str, ignored: Sequence[str]) -> str | None:
    for cell in ignored:
        key = column_key(cell)
        if key.startswith(_STEMS.get(name, ())) or get_close_matches(key, [column_key(name)], 1, cutoff=0.85):
            return cell
    return None
