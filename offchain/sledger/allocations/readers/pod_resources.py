"""What a Kubernetes pod reserves: its processors and memory, its devices, and its shares of a card."""

from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from sledger.allocations.facts import SHARE, WHOLE, spell
from sledger.allocations.readers.kubernetes_objects import Amounts, Container, Spec, parse_quantity
from sledger.allocations.readers.records import without_zeros
from sledger.allocations.readers.values import parse_text

# A share that is given in memory is counted in these, since a pod does not say how much its card has.
SHARE_OF_A_GIB = "share-1gib"

# HAMi's, Volcano's and Intel's names for a number of cards, for a part of each, and for MiB of each.
_SHARING = (
    ("nvidia.com/gpu", ("nvidia.com/gpucores", "nvidia.com/gpumem-percentage"), "nvidia.com/gpumem"),
    (
        "volcano.sh/vgpu-number",
        ("volcano.sh/vgpu-cores", "volcano.sh/vgpu-memory-percentage"),
        "volcano.sh/vgpu-memory",
    ),
    ("volcano.sh/gpu-number", (), "volcano.sh/gpu-memory"),
    ("gpu.intel.com/i915", ("gpu.intel.com/millicores",), ""),
)
# Run:ai and KAI say the same in annotations.
_ANNOTATIONS = ("gpu-fraction-num-devices", "gpu-fraction", "gpu-memory")
# What is counted in cards, whole or not.
_CARDS = ("nvidia.com/gpu", WHOLE, SHARE)


def shape_of(spec: Spec, granted: Mapping[str, Amounts], annotations: Mapping[str, str]) -> dict[str, Any]:
    """`granted` has, by container, the amounts that the node has agreed to. They beat those asked for."""
    reserved = _reserved(spec, granted)
    if not reserved.keys() & {*_CARDS, SHARE_OF_A_GIB}:
        reserved.update(_annotated(annotations))
    amounts = {
        "gpu": {name: spell(Fraction(reserved.pop(name, 0))) for name in (WHOLE, SHARE, SHARE_OF_A_GIB)},
        "vcpu": spell(Fraction(reserved.pop("cpu", 0))),
        "memory": spell(Fraction(reserved.pop("memory", 0)) / 2**30),
        "storage": spell(Fraction(reserved.pop("ephemeral-storage", 0)) / 2**30),
    }
    devices = {parse_text(name): spell(Fraction(amount)) for name, amount in reserved.items() if amount}
    return without_zeros(amounts) | {"devices": devices}


def _reserved(spec: Spec, granted: Mapping[str, Amounts]) -> Counter[str]:
    """As the scheduler counts it: init containers run one at a time, and sidecars go on running."""

    def of(container: Container) -> Counter[str]:
        return _with_shares(container.resources.reserved() | granted.get(container.name, {}))

    sidecars: Counter[str] = Counter()
    starting: Counter[str] = Counter()
    for container in spec.init_containers:
        if container.restart_policy == "Always":
            sidecars += of(container)
        else:
            starting = _larger(starting, sidecars + of(container))
    running = sum(map(of, spec.containers), sidecars)
    return Counter({**_larger(running, starting), **spec.resources.requests}) + Counter(spec.overhead)


def _larger(one: Counter[str], other: Counter[str]) -> Counter[str]:
    """Of two stages of a pod. A card at one stage and a share at the other are the same card."""
    with_more_cards = max(one, other, key=lambda stage: sum(stage[name] for name in _CARDS))
    return Counter({**(one | other), **{name: with_more_cards[name] for name in _CARDS}})


def _with_shares(amounts: dict[str, Fraction]) -> Counter[str]:
    shares: Counter[str] = Counter()
    for cards, percentages, memory in _SHARING:
        parts, mebibytes = (
            [amounts.pop(name, 0) / Fraction(1000 if "milli" in name else 100) for name in percentages],
            amounts.pop(memory, 0),
        )
        if any(parts) or mebibytes:
            count = amounts.pop(cards, Fraction(1))
            shares.update(share := _share(count, parts, Fraction(mebibytes)))
            if SHARE in share:
                # It may be more of the card than the percentage is, so it waits to be declared.
                shares.update({memory: count * mebibytes})
    return shares + Counter(amounts)


def _annotated(annotations: Mapping[str, str]) -> dict[str, Fraction]:
    """Anyone can write an annotation, so one that cannot be read is only named as not counted."""
    read = {}
    for name in (name for name in _ANNOTATIONS if name in annotations):
        try:
            read[name] = parse_quantity(annotations[name].strip())
        except ValueError:
            return {f"the unreadable annotation {name}": Fraction(1)}
    cards, fraction, memory = (read.get(name, Fraction()) for name in _ANNOTATIONS)
    mebibytes = memory / 2**20 if annotations.get("gpu-memory", "").endswith(("i", "M", "G")) else memory
    return _share(cards or Fraction(1), [fraction], mebibytes)


def _share(cards: Fraction, parts: Sequence[Fraction], mebibytes: Fraction) -> dict[str, Fraction]:
    if part := min(max(parts, default=0), 1):
        return {WHOLE if part == 1 else SHARE: cards * part}
    return {SHARE_OF_A_GIB: cards * mebibytes / 1024}
