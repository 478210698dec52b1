"""`sledger explorer`."""

import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import click

from sledger.cli.auditing import source_options
from sledger.cli.options import example, from_environment
from sledger.cli.services import start_service

if TYPE_CHECKING:
    from sledger.explorer.app import Explorer

LISTEN = click.option(
    "--listen",
    default="127.0.0.1:8730",
    show_default=True,
    metavar="HOST:PORT",
    help="Where to serve the pages.",
)


@click.command(epilog=example("sledger explorer --index index.db --bundles http://127.0.0.1:8080"))
@from_environment(
    "--index", click.STRING, "The file or PostgreSQL database that `sledger audit` keeps.", required=True
)
@source_options
@LISTEN
def explorer(
    index: str, bundles: str | None, kubo: str | None, deployment: Path, rpc: str, listen: str
) -> None:
    """Serve an audit's index as pages and a JSON API, until stopped. It changes nothing."""
    from sledger.audit.reading import require_source
    from sledger.audit.site.index import Index
    from sledger.audit.verifier import open_source
    from sledger.chain.contracts import Contracts
    from sledger.explorer.app import Explorer

    source, contracts = require_source(open_source(bundles, kubo)), Contracts.open(deployment, rpc)
    with closing(Index.open(index, contracts.domain, create=False)) as opened:
        serve_pages(Explorer(opened, contracts, source), listen)


def serve_pages(pages: "Explorer", listen: str, *, open_at: str | None = None) -> None:
    """With `open_at`, that page is opened in a browser if this is a terminal."""
    from sledger.system.typed import parse_host_port

    try:
        host, port = parse_host_port(listen, 8730)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--listen") from None
    stop = start_service("text")
    with pages.serving(host, port) as bound:
        url = f"http://{f'[{host}]' if ':' in host else host}:{bound}{open_at or '/'}"
        click.echo(f"The explorer is at {url} until you press Ctrl-C.", err=True)
        if open_at and sys.stdout.isatty():
            click.launch(url)
        while not stop.wait(0.5):
            pass
