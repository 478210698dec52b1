"""Who holds which GPU in Kubernetes, from the pod labels that the GPUs' exporter puts on its series."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from pydantic import StrictBool

from sledger.devices.exporters import Series
from sledger.errors import UnreachableError
from sledger.holders import AccountSource, Host
from sledger.system.config import Url

# Run:ai and KAI hold a card with a pod in these, and let other pods use fractions of it.
PLACEHOLDER_NAMESPACES = frozenset({"runai-reservation", "kai-resource-reservation"})


class KubernetesSource(AccountSource):
    #: The exporter that has the pod labels. The default is `gpus.url`.
    url: Url | None = None
    trust_idle: StrictBool = False
    #: Leave a shared GPU unbilled, and bill the rest. Otherwise the machine takes no samples.
    skip_shared: StrictBool = False

    def accounts(self, host: Host) -> Callable[[float], Mapping[str, str]]:
        page = host.exporter(self.url)
        return lambda _: namespaces(
            page(), host.uuids, trust_idle=self.trust_idle, skip_shared=self.skip_shared
        )

    def skipped(self, host: Host) -> Collection[str]:
        cards = _cards(host.exporter(self.url)()) if self.skip_shared else {}
        return [uuid for uuid, card in cards.items() if card.is_shared]


@dataclass
class _Card:
    namespaces: set[str] = field(default_factory=set)
    # Each MIG instance's or partition's share of the card, and those that have a pod.
    parts: dict[str, float] = field(default_factory=dict)
    held: set[str] = field(default_factory=set)
    has_fractions: bool = False

    @property
    def is_shared(self) -> bool:
        # Seven sevenths add up to a little under 1.
        all_held = not self.parts or (self.parts.keys() <= self.held and sum(self.parts.values()) > 0.99)
        return bool(self.namespaces) and (len(self.namespaces) > 1 or self.has_fractions or not all_held)


def namespaces(
    page: Iterable[Series], uuids: Sequence[str], *, trust_idle: bool, skip_shared: bool
) -> dict[str, str]:
    """The namespace that holds each GPU whole, by lower-case UUID."""
    cards = _cards(page)
    if absent := [uuid for uuid in uuids if uuid not in cards]:
        raise UnreachableError(
            f"The exporter does not list {absent[0]}, so its holder is unknown. "
            "Check gpus.uuids, and that the exporter sees every GPU."
        )
    if not trust_idle and not any(card.namespaces for card in cards.values()):
        raise UnreachableError(
            "The exporter names no pod, which is also how it looks with Kubernetes mode off. For "
            "dcgm-exporter, set DCGM_EXPORTER_KUBERNETES=true, and KUBERNETES_ENABLE_DRA=true if pods claim "
            "GPUs through DRA. Once `sledger probe holders` has shown a namespace, set holders.trust_idle."
        )
    shared = [uuid for uuid in uuids if cards[uuid].is_shared]
    if shared and not skip_shared:
        raise UnreachableError(
            f"{shared[0]} is shared or held in part, and a sample has one holder for a whole GPU. "
            "Set holders.skip_shared to leave such GPUs unbilled."
        )
    return {uuid: name for uuid in uuids if uuid not in shared for name in cards[uuid].namespaces}


def _cards(page: Iterable[Series]) -> dict[str, _Card]:
    cards: dict[str, _Card] = defaultdict(_Card)
    for series in page:
        card, labels = cards[series.gpu.lower()], series.labels
        if series.part:
            card.parts[series.part] = series.share
        if namespace := labels.get("namespace") or labels.get("pod_namespace"):
            card.namespaces.add(namespace)
            card.held.add(series.part)
            # `vgpu` numbers a time slice.
            card.has_fractions |= namespace in PLACEHOLDER_NAMESPACES or bool(labels.get("vgpu"))
        elif labels.get("pod") or labels.get("pod_name"):
            raise UnreachableError(
                "The exporter names a pod without its namespace. Read the exporter itself, not a copy."
            )
    return cards
