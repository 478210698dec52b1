"""What Prometheus can ask of the node."""

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

FAILING = Gauge("sledger_node_failing", "1 while a task's last try failed", ["task"], registry=REGISTRY)
SHELLS = Gauge("sledger_node_shells", "Shells that are open", registry=REGISTRY)
FAILED_WORKSPACES = Counter(
    "sledger_node_failed_workspaces", "Workspaces that the node gave up on", registry=REGISTRY
)
