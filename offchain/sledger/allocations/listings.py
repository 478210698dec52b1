"""What a listing of pods or jobs says by leaving some out."""

from sqlalchemy import Connection

from sledger.allocations import history, schema
from sledger.allocations.facts import Fact, Kind, now
from sledger.allocations.history import END_UNLISTED, IS_UNLISTED, Added
from sledger.allocations.readers.files import Reader
from sledger.protocol.units import count


def follow_listings(
    db: Connection, reader: Reader, added: Added, end: int | None, *, replace: bool
) -> tuple[Added, int, list[str]]:
    """Ends the unlisted pods at `end`, if it is given. Also gives how many still count, and the warnings."""
    warnings, reopened, pods = [], {*added.closed_periods}, reader.listed_pods
    if pods is None and end is not None:
        raise history.refusal([f"{END_UNLISTED} needs a listing of pods."])
    returned = history.ended_as_unlisted(db, pods) if pods else []
    for pod in returned if replace else ():
        reopened.update(history.withdraw(db, IS_UNLISTED & (schema.facts.c.resource_id == pod), now())[1])
    if returned and not replace:
        warnings.append(
            f"This listing shows {count(len(returned), 'pod')} that {END_UNLISTED} has ended. "
            "If it is the newer listing, import it again with --replace."
        )
    unlisted = [] if pods is None else history.still_running(db, Kind.SCHEDULE, pods)
    if end is not None:
        ends = [Fact(pod, "", end, Kind.DEADLINE, {}) for pod, since in unlisted if since <= end]
        ended, unlisted = history.add(db, [(END_UNLISTED, ends)], now(), replacing=replace), []
        added, reopened = added._replace(new=added.new + ended.new), reopened | {*ended.closed_periods}
    jobs = [] if reader.running_jobs is None else history.still_running(db, Kind.JOB, reader.running_jobs)
    if jobs:
        warnings.append(
            f"This file lacks {count(len(jobs), 'job')} that were running, such as {jobs[0][0]}. "
            "They go on counting until you import their ends, so run sacct with an earlier -S."
        )
    if added.with_unknown_claims:
        warnings.append(
            f"The claims of {count(added.with_unknown_claims, 'pod')} were not imported, so they are "
            "under the profile `unknown`. While pods run, import `kubectl get resourceclaims -A -o json`."
        )
    return added._replace(closed_periods=sorted(reopened)), len(unlisted), warnings
