"""The collector's tasks, its metrics and its doctor."""

from collections.abc import Iterator
from functools import partial
from threading import Event

from prometheus_client import CollectorRegistry, Gauge

from sledger.allocations import metering
from sledger.allocations.api import Allocations
from sledger.allocations.caveats import Caveats
from sledger.allocations.collector.config import CollectorConfig, KubernetesConfig, SlurmConfig
from sledger.allocations.collector.kubernetes import Api, Follower
from sledger.allocations.collector.recorder import Recorder
from sledger.allocations.collector.slurm import ask_sacct, follow_slurm
from sledger.allocations.declared import not_counted_among
from sledger.allocations.facts import SECOND, format_time
from sledger.allocations.readers.files import Reading
from sledger.allocations.readers.sacct import NO_GPUS
from sledger.system import log
from sledger.system.health import Caution, Complaint, Finding, Health, examine
from sledger.system.service import Tasks, monitoring

_RETRY_SECONDS = 5


def run_collector(config: CollectorConfig, stop: Event) -> None:
    metrics = CollectorRegistry()

    def gauge(name: str, text: str, *labels: str) -> Gauge:
        return Gauge(f"sledger_collector_{name}", text, labels, registry=metrics)

    tasks = Tasks(stop, Health(gauge("failing", "Whether a task's last round failed.", "task")))
    seen = gauge("seen_timestamp_seconds", "The time up to which the cluster has been seen and metered.")
    running = gauge("running", "Pods or jobs that are counting now.")
    not_counted, complaint = (
        gauge("not_counted", "Resource names that wait to be declared."),
        Complaint(log.warning, "not_counted"),
    )

    with Allocations(config.db) as allocations:
        reading = Reading(tenant_label=config.kubernetes.tenant_label if config.kubernetes else None)
        recorder = Recorder(allocations.database, config.name, reading)
        gauge("refused", "Pods or jobs that could not be read.").set_function(lambda: len(recorder.refused))

        def meter() -> None:
            # Never past what was seen, or a cluster that is out of reach would go on being billed.
            if until := recorder.seen_until():
                metering.run(allocations.database, until)
                seen.set(until // SECOND)
            running.set(len(recorder.running()))
            not_counted.set(len(names := not_counted_among(allocations.declarations())))
            for sentence in Caveats(not_counted=names).sentences():
                complaint.make(sentence)

        def problems() -> list[str]:
            return [*tasks.health.problems(), *list(recorder.refused.values())[:10]]

        with monitoring(config.monitor, metrics, problems):
            log.info("started", f"Following {config.name}.")
            if cluster := config.kubernetes:
                for kind in ("claims", "pods"):
                    tasks.start(
                        kind,
                        Follower(Api(cluster), recorder, kind).follow,
                        min(cluster.every, _RETRY_SECONDS),
                    )
                tasks.repeat("meter", meter, cluster.every)
            elif slurm := config.slurm:
                tasks.start("jobs", partial(follow_slurm, slurm, recorder), slurm.every)
                tasks.repeat("meter", meter, min(slurm.every, 60))


def examine_collector(config: CollectorConfig) -> Iterator[Finding]:
    yield examine("database", partial(_check_database, config))
    if config.kubernetes:
        for kind in ("pods", "claims"):
            yield examine(kind, partial(_check_kubernetes, config.kubernetes, kind))
    if config.slurm:
        yield examine("jobs", partial(_check_slurm, config.slurm))


def _check_database(config: CollectorConfig) -> str:
    with Allocations(config.db, create=False) as allocations:
        for sentence in Caveats(not_counted=not_counted_among(allocations.declarations())).sentences():
            raise Caution(sentence)
        until = Recorder(allocations.database, config.name, Reading()).seen_until()
    return (
        f"It has the cluster {config.name} up to {format_time(until)}."
        if until
        else f"It has nothing from the cluster {config.name} yet."
    )


def _check_kubernetes(config: KubernetesConfig, kind: str) -> str:
    api = Api(config.model_copy(update={"every": 1}))
    if not (path := api.path_of(kind)):
        return "The cluster does not use DRA."
    _, version = api.page(path, limit=1)
    list(api.watch(path, version["resourceVersion"]))
    return f"It can list and watch the {kind}."


def _check_slurm(config: SlurmConfig) -> str:
    jobs = [job for _, job in ask_sacct(config, "-S", f"now-{config.look_back}", "-E", "now")]
    if not jobs:
        raise Caution("sacct shows no recent job. If there were some, check PrivateData in slurmdbd.conf.")
    if not any("gres/gpu" in job["AllocTRES"] for job in jobs):
        raise Caution(NO_GPUS)
    return f"sacct shows {len(jobs):,} recent jobs, of {len({job['User'] for job in jobs}):,} users."
