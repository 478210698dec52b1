"""Who holds which GPU in Kubernetes, from the pod labels that dcgm-exporter puts on its series."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from prometheus_client.samples import Sample
from pydantic import StrictBool

from sledger.errors import UnreachableError
from sledger.holders import AccountSource, Host
from sledger.system.config import Url

# The namespaces on one board, by MIG instance. The board itself is "".
_Board = dict[str, set[str]]


class KubernetesSource(AccountSource):
    url: Url | None = None
    trust_idle: StrictBool = False
    skip_shared: StrictBool = False

    def accounts(self, host: Host) -> Callable[[float], Mapping[str, str]]:
        page = host.exporter(self.url)
        return lambda _: namespaces(
            page(), host.uuids, trust_idle=self.trust_idle, skip_shared=self.skip_shared
        )


def namespaces(
    page: Iterable[Sample], uuids: Sequence[str], *, trust_idle: bool, skip_shared: bool
) -> dict[str, str]:
    """The namespace that holds each GPU whole, by lower-case UUID."""
    boards = _boards(page)
    if absent := [uuid for uuid in uuids if uuid not in boards]:
        raise UnreachableError(
            f"dcgm-exporter does not list {absent[0]}, so its holder is unknown. "
            "Check gpus.uuids, and that the exporter sees every GPU."
        )
    if not trust_idle and not any(any(board.values()) for board in boards.values()):
        raise UnreachableError(
            "dcgm-exporter names no pod, which is also how it looks with Kubernetes mode off. "
            "Set DCGM_EXPORTER_KUBERNETES=true. Once `sledger probe holders` has shown a namespace, "
            "set holders.trust_idle."
        )
    accounts = {}
    for uuid in uuids:
        names = set().union(*boards[uuid].values())
        every_instance_held = all(held for instance, held in boards[uuid].items() if instance)
        if len(names) == 1 and every_instance_held:
            accounts[uuid] = names.pop()
        elif names and not skip_shared:
            raise UnreachableError(
                f"{uuid} is shared or held in part, and a sample has one holder for a whole GPU. "
                "Set holders.skip_shared to leave such GPUs unbilled."
            )
    return accounts


def _boards(page: Iterable[Sample]) -> dict[str, _Board]:
    boards: dict[str, _Board] = defaultdict(lambda: defaultdict(set))
    for labels in (series.labels for series in page):
        held = boards[labels["UUID"].lower()][labels.get("GPU_I_ID", "")]
        if namespace := labels.get("namespace") or labels.get("pod_namespace"):
            held.add(namespace)
        elif labels.get("pod") or labels.get("pod_name"):
            raise UnreachableError(
                "dcgm-exporter names a pod without its namespace. Read the exporter itself, not a copy."
            )
    return boards
