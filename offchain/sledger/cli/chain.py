"""What the commands that read the chain or send transactions share."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from functools import partial, wraps
from pathlib import Path
from typing import Any

import click
from web3.types import TxReceipt

from sledger.chain.abi import Action
from sledger.chain.contracts import Contracts
from sledger.chain.fees import MAX_FEE_GWEI
from sledger.chain.wallet import Wallet, hash_of
from sledger.cli.keystores import unlock
from sledger.cli.options import (
    ADDRESS,
    ID,
    PATH,
    chain_options,
    fee_option,
    json_option,
    password_option,
    stack,
)
from sledger.cli.output import cell, print_error, print_fields, print_json
from sledger.errors import SledgerError
from sledger.governance.sending import Plan, Sent, send_plan, sent_in, write_safe_files
from sledger.market.parties import Party, Step
from sledger.protocol.fields import keccak

Command = Callable[..., None]
# Reads what stands on the chain, given the party, its last receipt and the command's options.
Show = Callable[[Party, TxReceipt, Mapping[str, Any]], Mapping[str, object]]
Then = Callable[..., Mapping[str, object]]

_NOTHING_TO_DO = "Nothing to do: the chain already says so."

site_argument = click.argument("site", type=ID)


def reads(show: Callable[..., int | None]) -> Callable[..., int | None]:
    """Make a command of a function that takes `contracts` and `as_json`."""

    @wraps(show)
    def command(deployment: Path, rpc: Sequence[str], **options: Any) -> int | None:
        return show(contracts=Contracts.open(deployment, rpc), **options)

    return stack(chain_options, json_option)(command)


def sends(make_plan: Callable[..., Plan]) -> Command:
    """Make a command of a function that takes the contracts, and finds on the chain who must send."""
    return _sending(make_plan, lambda contracts, _, options: make_plan(contracts, **options))


def sends_and_then(then: Then) -> Callable[[Callable[..., Plan]], Command]:
    """Like `sends`. Once the chain holds the plan, `then` gets the same arguments, and gives fields."""
    return lambda make_plan: _sending(
        make_plan, lambda contracts, _, options: make_plan(contracts, **options), then=then
    )


def sends_as_anyone(make_plan: Callable[..., Plan]) -> Command:
    """Make a command of a function that takes the contracts and the sender's address."""

    def prepare(contracts: Contracts, sender: Wallet | str | None, options: Any) -> Plan:
        address = sender.address if isinstance(sender, Wallet) else _named(sender)
        return make_plan(contracts, address, **options)

    return _sending(make_plan, prepare)


def acts_as(role: type[Party], show: Show) -> Callable[[Command], Command]:
    """Make a command of a function that takes a party of the market, and calls its steps."""

    def decorate(act: Command) -> Command:
        def prepare(contracts: Contracts, sender: Wallet | str | None, options: Any) -> Plan:
            actions: list[Action] = []
            party = role(contracts, sender if isinstance(sender, Wallet) else _named(sender), plan=actions)
            act(party, **options)
            return Plan(actions, party.address)

        return _sending(act, prepare, show)

    return decorate


def _named(safe: str | None) -> str:
    if safe is None:
        raise click.UsageError(
            "Any account could send this, so --safe-file needs --safe, the Safe's address."
        )
    return safe


def _sending(
    named_after: Callable[..., object],
    prepare: Callable[[Contracts, Wallet | str | None, Any], Plan],
    show: Show | None = None,
    then: Then | None = None,
) -> Command:
    @chain_options
    @click.option("--keystore", type=PATH, help="Send now, signed with the key in this keystore file.")
    @password_option
    @fee_option(MAX_FEE_GWEI)
    @click.option(
        "--safe-file", type=PATH, help="Send nothing. Write this file for a Safe's Transaction Builder."
    )
    @click.option(
        "--safe",
        type=ADDRESS,
        help="With --safe-file, the Safe's address. By default, the account that has the role.",
    )
    @json_option
    @wraps(named_after)
    def command(
        deployment: Path,
        rpc: Sequence[str],
        keystore: Path | None,
        password_file: Path | None,
        max_fee_gwei: Decimal,
        safe_file: Path | None,
        safe: str | None,
        as_json: bool,
        **options: Any,
    ) -> None:
        if (keystore is None) == (safe_file is None):
            raise click.UsageError(
                "Give either --keystore, to send now, or --safe-file, to write it for a Safe."
            )
        if keystore and safe:
            raise click.UsageError("--safe goes with --safe-file. Leave it out to send with --keystore.")
        contracts = Contracts.open(deployment, rpc)
        if safe_file:
            plan = prepare(contracts, safe, options)
            plan = Plan(plan.actions, safe or plan.sender)
            if then and not plan.actions:
                print_fields(then(contracts, **options), as_json)
            else:
                _print_written(plan, write_safe_files(contracts, plan, safe_file), as_json)
        elif keystore:
            wallet = open_wallet(contracts, keystore, password_file, max_fee_gwei)
            purpose = _purpose(named_after, contracts, options)
            # First, since a plan that is made from the state after a payment would pay again.
            if earlier := wallet.resume(purpose):
                sending: Iterable[Sent] = [sent_in(contracts, earlier.description, earlier.receipt)]
            else:
                sending = send_plan(contracts, prepare(contracts, wallet, options), wallet, purpose)
            result = partial(_shown, show, contracts, wallet, options) if show else None
            if last := _print_sent(
                sending, result, partial(then, contracts, **options) if then else dict, as_json
            ):
                wallet.forget(last)

    return command


def _purpose(command: Callable[..., object], contracts: Contracts, options: Mapping[str, Any]) -> str:
    """What makes two runs the same wish. It is hashed, since an option may hold a secret."""
    what = sorted(
        (name, value) for name, value in options.items() if name not in ("permit", "overpay", "yes")
    )
    return keccak(ascii((command.__module__, command.__name__, contracts.domain.ledger, what)).encode()).hex()


def _shown(
    show: Show, contracts: Contracts, wallet: Wallet, options: Any, receipt: TxReceipt
) -> Mapping[str, object]:
    return show(Party(contracts, wallet), receipt, options)


def open_wallet(
    contracts: Contracts, keystore: Path, password_file: Path | None, max_fee_gwei: Decimal
) -> Wallet:
    key, tell = unlock(keystore, password_file), partial(click.echo, err=True)
    return Wallet(contracts.node, key, max_fee_gwei=max_fee_gwei, cap_setting="--max-fee-gwei", tell=tell)


def _print_sent(
    sending: Iterable[Sent],
    result: Callable[[TxReceipt], Mapping[str, object]] | None,
    then: Then,
    as_json: bool,
) -> TxReceipt | None:
    """Gives the last receipt."""
    sent: list[dict[str, object]] = []
    standing: dict[str, object] = {}
    for description, receipt, events in sending:
        transaction = hash_of(receipt)
        sent.append({"description": description, "transaction": transaction, "events": events})
        if not as_json:
            click.echo(f"{description}: done in {transaction}")
            for event in events:
                (_, name), *fields = event.items()
                click.echo(f"  {name}  " + "  ".join(f"{field}={cell(value)}" for field, value in fields))
    try:
        standing = dict(result(receipt)) if result and sent else dict(then())
    except SledgerError as error:
        click.echo(f"It is done, but its result could not be read: {error}", err=True)
    if as_json:
        print_json({**standing, "transactions": sent})
    elif standing:
        print_fields(standing, as_json=False)
    elif not sent:
        click.echo(_NOTHING_TO_DO)
    return receipt if sent else None


def _print_written(plan: Plan, paths: list[Path], as_json: bool) -> None:
    if as_json:
        print_json({"safe": plan.sender, "files": paths})
        return
    for path, action in zip(paths, plan.actions, strict=True):
        click.echo(f"{action.description}: wrote {path}")
    them = "that file" if len(paths) == 1 else "those files, in order,"
    load = f"Nothing was sent. Load {them} into the Transaction Builder of {plan.sender}."
    click.echo(load if paths else _NOTHING_TO_DO)


def print_steps(steps: Iterable[Step], as_json: bool) -> list[Step]:
    """A line for each, as it is done."""
    done = []
    for step in steps:
        done.append(step)
        if as_json:
            click.echo(json.dumps(step._asdict()))
        elif step.error:
            print_error(f"{step.description}: {step.error}")
        else:
            click.echo(step.description + (f": done in {step.transaction}" if step.transaction else "."))
    return done
