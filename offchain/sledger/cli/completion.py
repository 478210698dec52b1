"""`sledger completion`."""

import click

from sledger.cli.options import example


@click.command(epilog=example("sledger completion bash > ~/.local/share/bash-completion/completions/sledger"))
@click.argument("shell", type=click.Choice(["bash", "fish", "zsh"], case_sensitive=False))
@click.pass_context
def completion(context: click.Context, shell: str) -> int:
    """Print the script with which a shell completes commands and flags."""
    from click.shell_completion import shell_complete

    return shell_complete(context.find_root().command, {}, "sledger", "_SLEDGER_COMPLETE", f"{shell}_source")
