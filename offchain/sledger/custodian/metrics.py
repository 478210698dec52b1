"""What Prometheus can ask of the custodian."""

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)


def _gauge(name: str, meaning: str, *labels: str) -> Gauge:
    """Unknown until it is set, and not zero."""
    gauge = Gauge(f"sledger_custodian_{name}", meaning, labels, registry=REGISTRY)
    if not labels:
        gauge.set(float("nan"))
    return gauge


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"sledger_custodian_{name}", meaning, labels, registry=REGISTRY)


LEADER = _gauge("leader", "1 while this process leads, and 0 while it stands by")
FAILING = _gauge("failing", "1 while a task's last try failed", "task")
FOREIGN_ROOT = _gauge("foreign_root", "1 while the Ledger holds a root that was not built here")
NEXT_HOUR = _gauge("next_hour_timestamp_seconds", "The start of the first hour that is not posted")
POSTS_AFFORDABLE = _gauge("posts_affordable", "How many hours the key can pay to post at the present fee")
FEE_CAPPED = _gauge("fee_capped", "1 while max_fee_gwei holds a transaction back")
SILENT_METERS = _gauge("silent_meters", "Machines in service that sent nothing for five minutes")
SKEWED_METERS = _gauge("skewed_meters", "Meters whose clock was over 30 s off when last heard")
UNBILLED_GPUS = _gauge("unbilled_gpus", "GPUs held in this hour or the last by a holder with no agreement")
EXPIRING_AGREEMENTS = _gauge("expiring_agreements", "Agreements that end within 14 days, with none to follow")
UNKEPT_BUNDLES = _gauge("unkept_bundles", "Posted bundles that the folder or a Kubo should hold and lacks")
FREE_BYTES = _gauge(
    "free_bytes", "Room under the data or the bundles folder, by bytes or inodes, whichever is least"
)

SAMPLES = _counter("samples", "Samples stored")
UPLOADS_REFUSED = _counter("uploads_refused", "Uploads that were not taken whole", "reason")
TRANSACTIONS = _counter("transactions", "Transactions signed, replacements included")
REORGS = _counter("reorgs", "Times that a post was seen to leave the chain")
