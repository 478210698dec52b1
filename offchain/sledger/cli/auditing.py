"""What the commands that audit a site share."""

import io
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import click

from sledger.audit.auditor import Auditor
from sledger.audit.flags import read_models
from sledger.audit.index import Index, SiteState
from sledger.audit.reading import require_source
from sledger.audit.verifier import open_source
from sledger.chain.contracts import Contracts
from sledger.cli.options import PATH, F, from_environment, source_options, stack
from sledger.errors import InputError
from sledger.protocol.units import HOUR, hour_name
from sledger.system.processes import collect_rarely
from sledger.system.secrets import create_secret, read_secret


def audit_options(command: F) -> F:
    text = "Keep what is verified in this file or PostgreSQL database, and resume from it."
    return stack(
        source_options,
        from_environment("--index", click.STRING, text),
        from_environment(
            "--index-key", PATH, "The key that seals the index. By default, one in your settings folder."
        ),
        click.option("--models", type=PATH, help="Your own thresholds for the flags."),
        click.option(
            "--jobs", type=click.IntRange(1, 256), help="How many processes. By default, one for each core."
        ),
    )(command)


@contextmanager
def open_audit(
    site: str,
    *,
    bundles: str | None,
    kubo: str | None,
    deployment: Path,
    rpc: str,
    index: str | None,
    index_key: Path | None,
    models: Path | None,
    jobs: int | None,
    quick: bool = False,
) -> Iterator[Auditor]:
    source, thresholds = require_source(open_source(bundles, kubo)), None if quick else read_models(models)
    contracts = Contracts.open(deployment, rpc)
    contracts.registry.site(site)
    collect_rarely()
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(Index.open(index or f"{scratch}/index.db", contracts.domain, create=True)) as opened,
    ):
        key = _read_key(index_key) if index else secrets.token_bytes(32)
        yield Auditor(opened, key, contracts, site, source, thresholds, jobs or os.cpu_count() or 1)


def _read_key(path: Path | None) -> bytes:
    path = path or Path(click.get_app_dir("sledger"), "index.key")
    return read_secret(path) if path.exists() else create_secret(path)


def run_audit(auditor: Auditor, since: int, until: int, *, again: bool = False) -> SiteState:
    """With a progress bar on a terminal."""
    shown = sys.stderr if sys.stderr.isatty() else io.StringIO()
    with click.progressbar(range(1), label="Auditing bundles", show_pos=True, file=shown) as bar:

        def progress(_: int, total: int) -> None:
            bar.length = total
            bar.update(1)

        return auditor.audit(since, until, progress, again=again)


def require_hours(state: SiteState, since: int, until: int) -> tuple[int, int]:
    """The posted part of the range. To find nothing wrong in no hours would prove nothing."""
    first, end = max(since, state.first_hour), min(until, state.next_hour)
    if first >= end:
        posted = (
            f"{hour_name(state.first_hour)} to {hour_name(state.next_hour - HOUR)}, in UTC"
            if state.first_hour < state.next_hour
            else "no hour yet"
        )
        raise InputError(f"No hour in that range is posted. {state.site} has posted {posted}.")
    return first, end
