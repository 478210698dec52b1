"""The contracts' custom errors, in words."""

from contextlib import suppress
from typing import Any

from eth_abi.abi import decode
from eth_abi.exceptions import DecodingError

from sledger.chain.abi import DESCRIBED, artifact, spell
from sledger.errors import RefusedError
from sledger.protocol.fields import keccak, to_hex
from sledger.protocol.quotes import positions_of
from sledger.protocol.units import money

_CONTRACTS = (*DESCRIBED, "Ledger", "Market", "Admissions", "Leases", "Rentals", "Challenges")
_WORDS = {
    "AccountExists": "The tenant {tenantRef} has an account already. Draft the period again.",
    "AgentLimitReached": "The agent may pay no more penalties until {resetsAt}. Use the provider's key.",
    "AlreadyMoved": "{machineId} has been moved. Use its new id.",
    "AlreadyOwned": "{machineId} has owners, and only they can change that, with `sledger owner sell`.",
    "AlreadyReady": "Lease {id} has been reported ready. Either side can end it.",
    "AlreadyRetired": "{machineId} has retired, and its last hour, {lastHour}, can no longer be changed.",
    "AlreadyRevoked": "{key} is already revoked from {voidSince}. Only an earlier time changes anything.",
    "AlreadySlashed": "{site} has been slashed for the hour from {hourStart}, which happens only once.",
    "BalanceTooLow": "{account} has {freeUsdc} free and needs {neededUsdc}. See `sledger vault --help`.",
    "BatchOutOfOrder": "The next batch of supplements to post is number {expected}, not {given}.",
    "BondTooLow": "The bond of {site} has {freeUsdc} that no booking reserves, and this needs {neededUsdc}.",
    "CapacityReached": "The offer for {machineId} has only {freeSlots} GPUs left. Ask for fewer.",
    "ChallengeTooLate": "The hour from {hourStart} could be challenged until {deadline}.",
    "CoolingDown": "The unbonded money of {site} can be collected from {leavesAt}. Try again then.",
    "DayInvoiced": "{site} is paid by invoice from {day} on, and not by the day. See `sledger invoice`.",
    "DayNotBegun": "The day from {day} has not begun, so it cannot be paid for yet.",
    "DayNotPosted": "The day from {day} still lacks hours. It can be closed without them from {timeout}.",
    "EmptyBatch": "Batch {batch} has no supplements, and a batch needs at least one.",
    "EndsAnyway": "Rental {id} ends at {end}, which is no later than its notice would.",
    "FormerBookingsRemain": "Your earlier bond of {site} still covers booking {id}. Let a keeper close it.",
    "GpusNotFree": "Of {machineId}, GPUs {wantedGpus} are wanted and {freeGpus} are free. Get a new quote.",
    "HoldOver": "It could be cancelled only until {heldUntil}. Mend it with a correction and a note.",
    "HourNotOver": "The hour from {hourStart} has not ended by the chain's clock. Wait for it.",
    "HourOutOfOrder": "The next hour to post starts at {expected}, not {given}.",
    "IdTaken": "The id {id} has been used, and ids are never reused. Choose another.",
    "InvalidDuration": "A lease lasts from 1 to {limit} seconds, not {duration}. For longer, book a rental.",
    "InvalidEscrow": "The escrow is {escrowUsdc}. It must be above zero and at most {limitUsdc}.",
    "InvalidMove": "To be moved, {formerId} must be retiring, and {machineId} must not have started.",
    "InvalidPayee": "Money for {payee} would be lost. Give another address.",
    "InvalidPeriod": "The next period of {site} must start at {start}, last 1 to 31 days, and be over.",
    "InvalidShares": "The shares of {machineId} must add up to 100%, and each must be at least 1%.",
    "InvalidTally": "A tally of booking {id} must cover from 1 to 168 whole hours that have all ended.",
    "InvalidTax": "{site} has no tax payee. Governance names one with `sledger settlement set-tax-payee`.",
    "InvalidTerm": "This provider rents for at most {limit} hours, not {epochs}. Choose another term.",
    "InvoiceHeld": "Invoice {number} can still be cancelled, so it pays out only from {heldUntil}.",
    "IssuerIsCustodian": "{issuer} is or was a custodian key of {site}, so it cannot issue. Use another.",
    "KeyAlreadyUsed": "{key} has served as a custodian key before. Make a new key.",
    "KeyNotVouched": "The provider of {site} does not vouch for the key {key}. See `sledger bond vouch`.",
    "ListingChanged": "The machines or meter keys of {site} have just changed. Check them, and try again.",
    "MeterNotVouched": "The provider does not vouch for the meter of {machineId}. See `sledger bond vouch`.",
    "NoAccount": "The tenant {tenantRef} has no account at this site. Its first invoice opens one.",
    "NoFormerBond": "{site} has no bond of a former operator.",
    "NoInvoice": "{site} has no invoice {number}, or it is cancelled. See `sledger invoice list`.",
    "NoKeyToSuspend": "Site {site} has no key, or it is already suspended.",
    "NoTerms": "{site} has no terms for the day from {day}. `sledger settlement show` lists its days.",
    "NotExpired": "The provider has until {readyBy} to report lease {id} ready. Either side can end it now.",
    "NotExtendable": "Booking {id} is not running, was cancelled, or cannot be extended by that much.",
    "NotGovernance": "{caller} is not governance. Use that account.",
    "NotInService": "{machineId} is out of service, or retires or changes its meter key too soon.",
    "NotIssuer": "{caller} is not the issuer of {site}. See `sledger settlement terms`.",
    "NotNamedKey": "Governance has not named {caller} as the next key of {site}.",
    "NotOfSite": "{machineId} is not a machine of {site}.",
    "NotOffered": "{machineId} is not on the market. `sledger offer list` shows what is.",
    "NotOpen": "Booking {id} is not open. Check its id, and whether it is a lease or a rental.",
    "NotOperator": "{caller} is not the operator of {site}. Send this from the operator's account.",
    "NotParty": "{caller} may not do this to booking {id}. Use the account of the side that may.",
    "NotPostingKey": "{caller} is not the custodian key of {site}, or is suspended. See `sledger key list`.",
    "NotProvider": "{caller} has not bonded {site}. Its operator does so with `sledger bond add`.",
    "NotQuotedRenter": "The quote is for {renter}, not {caller}. Use that account, or get a new quote.",
    "NotSuspended": "{key} is not the suspended key of {site}. See `sledger key list`.",
    "NothingToSlash": "{site} has no bond that answers for the key that posted that hour.",
    "NoticeChanged": "The offer's notice is now {offeredHours} hours, not {expectedHours}. Get a new quote.",
    "NumberOutOfOrder": "The next number is {expected}, not {given}. Run `sledger invoice draft` again.",
    "OwnableUnauthorizedAccount": "{account} is not governance, or was not offered it. Use that account.",
    "PowerNotCommitted": "The power costs of the period from {start} were cancelled, or can still be.",
    "PriceAboveMaximum": "The total is now {totalUsdc}, above your maximum of {maximumUsdc}.",
    "QuoteForOtherGpus": "The quote is not for the GPUs of lease {id}. Ask for one with `--extend {id}`.",
    "QuoteNotCurrent": "The quote is good from {issuedAt} until {expiresAt}. Get a new one.",
    "QuoteNotSigned": "The quote was changed, or not signed by the provider or its agent. Get a new one.",
    "QuoteUsed": "The quote has been used for lease {id}, and works only once. Get a new one.",
    "ReadyTooLate": "Lease {id} had to be ready by {readyBy}. `sledger lease expire` refunds it.",
    "RoleConflict": "{account} cannot be a custodian key and also governance or an operator. Use another.",
    "ShareTooSmall": "{caller} owns less of {machineId} than that. See `sledger owner list`.",
    "SiteInvoiced": "{site} is invoiced or paid through the Settlement, so it cannot be on the market.",
    "SiteNotPosting": "{site} has no key that may post, or is over a day behind, so it takes no bookings.",
    "SlashedThatDay": "{site} was slashed for a post of {postedAt}, and is not for two within a day.",
    "StartTooLate": "The term would now start at {start}, not by {latestStart}. Get a new quote.",
    "TallyNotSigned": "The meter of booking {id}, {meter}, did not sign that tally.",
    "TermsAboveLimit": "--tariff can be at most $100, --max-wh 100,000, and --fee 100%.",
    "TokenIsStablecoin": "That token is the stablecoin, which counts as a payment. Leave out --token.",
    "UnknownKey": "{key} never served as a custodian key. `sledger key list` shows those that did.",
    "UnknownMachine": "The Registry lists no machine {machineId}. Ids are case-sensitive.",
    "UnknownSite": "The Registry lists no site {site}. Ids are case-sensitive, and governance adds sites.",
    "WrongCount": "The hour has {given} records and the Registry lists {expected} machines.",
    "ZeroAddress": "The zero address cannot be an operator or a meter key.",
    "ZeroAmount": "The amount must be above zero.",
}
_ERROR_STRING = keccak(b"Error(string)")[:4]


def refusal(revert_data: bytes) -> RefusedError:
    if revert_data[:4] == _ERROR_STRING:
        with suppress(DecodingError, OverflowError):
            reason = decode(["bytes"], revert_data[4:])[0][:300].decode(errors="replace")
            return RefusedError(f"A contract refused, and said: {reason!r}", "Error")
    for error in (entry for name in _CONTRACTS for entry in artifact(name)["abi"]):
        types = [field["type"] for field in error.get("inputs", ())]
        if (
            error["type"] != "error"
            or keccak(f"{error['name']}({','.join(types)})".encode())[:4] != revert_data[:4]
        ):
            continue
        try:
            values = zip(error["inputs"], decode(types, revert_data[4:]), strict=True)
            fields = {field["name"]: _spell(field["name"], field["type"], value) for field, value in values}
        except (DecodingError, ValueError, OverflowError):
            break
        words = _WORDS.get(error["name"])
        message = words.format(**fields) if words else f"The contract refused: {error['name']} {fields}"
        return RefusedError(message, error["name"])
    return RefusedError(f"The contract refused, with the data 0x{revert_data[:100].hex()}.", "")


def _spell(name: str, abi_type: str, value: Any) -> Any:
    if name.endswith("Usdc"):
        return money(value)
    if name == "tenantRef":
        return to_hex(value)
    if name.endswith("Gpus"):
        return list(positions_of(value))
    return spell(abi_type, value)
