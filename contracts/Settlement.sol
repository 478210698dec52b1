// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {Ownable} from "@openzeppelin/contracts/access/Ownable.sol";
import {IERC20Metadata} from "@openzeppelin/contracts/token/ERC20/extensions/IERC20Metadata.sol";
import {SafeERC20} from "@openzeppelin/contracts/token/ERC20/utils/SafeERC20.sol";
import {ReentrancyGuardTransient} from "@openzeppelin/contracts/utils/ReentrancyGuardTransient.sol";
import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

import {ILedger} from "./interfaces/ILedger.sol";
import {IPayouts} from "./interfaces/IPayouts.sol";
import {IRegistry} from "./interfaces/IRegistry.sol";
import {ISettlement} from "./interfaces/ISettlement.sol";
import {Billing, NOTICE} from "./libraries/Billing.sol";
import {BPS, FINALITY, MAX_WATTS} from "./libraries/Limits.sol";

/// @title Sledger's settlement
/// @notice See `ISettlement`. It has no owner of its own and cannot be upgraded.
contract Settlement is ISettlement, ReentrancyGuardTransient {
    using SafeERC20 for IERC20Metadata;

    /// @dev Unpaid power is carried from terms to terms only while their payees and fee stay the same. Otherwise
    /// the order in which days are closed would decide who pays it. `first` is where such a run begins, and only
    /// that one keeps `powerPaid`.
    struct DatedTerms {
        uint40 fromDay;
        uint32 first;
        uint96 powerPaid;
        Terms terms;
    }

    struct Site {
        uint40 termsSetAt;
        uint40 paidUntil;
        uint40 countedUntil;
        // The power of each earlier day is counted for good.
        uint40 finalUntil;
        DatedTerms[] terms;
    }

    /// @dev A day as it was last counted. Twenty-four hours' totals fit, whatever was posted.
    struct Count {
        bool isWhole;
        // The last counted hour of each key. A revocation that voids any hour voids one of these.
        uint24 lastOfEachKey;
        uint72 grossUsdc;
        uint64 powerLine;
        // Of this day and all before it.
        uint88 powerSoFar;
    }

    struct Receipts {
        bool closed;
        uint128 received;
        uint96 powerCredited;
    }

    /// @dev `isKnown` keeps the slot filled, which makes each credit 17,100 gas cheaper.
    struct Credit {
        uint248 amount;
        bool isKnown;
    }

    uint256 private constant MAX_TARIFF = 100e6;
    // Twice the outage that a custodian is built to outlast.
    uint40 private constant CLOSING_TIMEOUT = 14 days;

    ILedger private immutable LEDGER;
    IRegistry private immutable REGISTRY;
    IERC20Metadata private immutable TOKEN;
    IPayouts private immutable PAYOUTS;
    address private immutable INVOICES;

    mapping(address payee => Credit) private _credits;
    mapping(bytes32 site => Site) private _sites;
    mapping(bytes32 site => mapping(uint256 day => Count)) private _counts;
    mapping(bytes32 site => mapping(uint256 day => Receipts)) private _receipts;

    modifier onlyParts() {
        if (msg.sender != address(PAYOUTS) && msg.sender != INVOICES) revert NotSettlementPart(msg.sender);
        _;
    }

    constructor(ILedger ledger_, IERC20Metadata token_, IPayouts payouts) {
        uint8 decimals = token_.decimals();
        if (decimals != 6) revert WrongDecimals(decimals);
        LEDGER = ledger_;
        REGISTRY = IRegistry(ledger_.registry());
        TOKEN = token_;
        (address registry, address settlement, address invoices) = payouts.parts();
        if (registry != address(REGISTRY) || settlement != address(this)) {
            revert NotSettlementPart(address(payouts));
        }
        (PAYOUTS, INVOICES) = (payouts, invoices);
    }

    /// @inheritdoc ISettlement
    function setTerms(bytes32 site, uint40 fromDay, Terms calldata terms) external {
        if (msg.sender != Ownable(address(REGISTRY)).owner()) revert NotGovernance(msg.sender);
        if (fromDay % 1 days != 0) revert NotWholeDay(fromDay);
        _welcome(terms.owner);
        _welcome(terms.powerPayee);
        _welcome(terms.feePayee);
        if (
            terms.tariffUsdcPerKwh > MAX_TARIFF || terms.maxWhPerMachineHour > MAX_WATTS || terms.feeBps > BPS
        ) {
            revert TermsAboveLimit();
        }

        // Only the last terms can be some that have not begun.
        DatedTerms[] storage dated = _sites[site].terms;
        if (dated.length != 0 && dated[dated.length - 1].fromDay > block.timestamp) dated.pop();
        uint40 earliest = Billing.dayDown(REGISTRY.getSite(site).firstHour);
        if (dated.length == 0) _sites[site].termsSetAt = uint40(block.timestamp);
        else earliest = Billing.dayUp(block.timestamp + NOTICE);
        if (fromDay < earliest) fromDay = earliest;
        uint256 first = dated.length;
        if (first != 0 && _paysAlike(dated[first - 1].terms, terms)) first = dated[first - 1].first;
        dated.push(DatedTerms(fromDay, uint32(first), 0, terms));
        emit TermsSet(site, fromDay, terms);
    }

    /// @inheritdoc ISettlement
    function pay(bytes32 site, Payment[] calldata payments) external nonReentrant {
        uint256 total;
        for (uint256 i; i < payments.length; ++i) {
            _book(site, payments[i].day, payments[i].amount);
            total += payments[i].amount;
        }
        _take(msg.sender, total);
    }

    /// @inheritdoc ISettlement
    function closeDay(bytes32 site, uint40 day) external {
        _requirePaidByTheDay(site, day);
        Receipts storage receipts = _receipts[site][day];
        if (receipts.closed) return;
        // Hours have no gaps, so the last one speaks for the day.
        uint40 timeout = day + 1 days + CLOSING_TIMEOUT;
        if (block.timestamp < timeout && LEDGER.getHour(site, day + 23 hours).postedAt == 0) {
            revert DayNotPosted(day, timeout);
        }
        receipts.closed = true;
        _credit(site, day, 0);
    }

    /// @inheritdoc ISettlement
    function recountDay(bytes32 site, uint40 day) external {
        _requirePaidByTheDay(site, day);
        // Terms that have not begun can still be replaced by earlier ones.
        if (day > block.timestamp) revert DayNotBegun(day);
        _powerThrough(site, day, LEDGER.nextHour(site));
    }

    /// @inheritdoc ISettlement
    function withdraw(address to) external {
        requirePayable(to);
        _withdraw(msg.sender, to);
    }

    /// @inheritdoc ISettlement
    function push(address payee) external {
        _withdraw(payee, payee);
    }

    /// @inheritdoc ISettlement
    function take(address payer, uint256 amount) external onlyParts nonReentrant {
        _take(payer, amount);
    }

    /// @inheritdoc ISettlement
    function credit(address payee, uint256 amount) external onlyParts {
        _add(payee, amount);
    }

    /// @inheritdoc ISettlement
    function welcome(address payee) external onlyParts {
        _welcome(payee);
    }

    /// @inheritdoc ISettlement
    function send(address to, uint256 amount) external onlyParts nonReentrant {
        TOKEN.safeTransfer(to, amount);
    }

    /// @inheritdoc ISettlement
    function creditOf(address payee) external view returns (uint256) {
        return _credits[payee].amount;
    }

    /// @inheritdoc ISettlement
    function getDays(bytes32 site, uint40 firstDay, uint256 count)
        external
        view
        returns (Day[] memory shown)
    {
        shown = new Day[](count);
        uint40 day = firstDay;
        for (uint256 i; i < count; ++i) {
            Receipts memory receipts = _receipts[site][day];
            (Day memory one,) = _count(site, day);
            (one.closed, one.received) = (receipts.closed, receipts.received);
            one.gap = int256(one.grossUsdc) - int256(one.received);
            if (one.closed) one.credited = _splitFeeDown(site, day, one.received, receipts.powerCredited);
            shown[i] = one;
            day += 1 days;
        }
    }

    /// @inheritdoc ISettlement
    function getTerms(bytes32 site, uint40 day) external view returns (Terms memory) {
        return _termsOf(site, day);
    }

    /// @inheritdoc ISettlement
    function firstDayOf(bytes32 site) external view returns (uint40) {
        return _sites[site].terms.length == 0 ? 0 : _sites[site].terms[0].fromDay;
    }

    /// @inheritdoc ISettlement
    function progressOf(bytes32 site) external view returns (uint40, uint40, uint40) {
        return (_sites[site].termsSetAt, _sites[site].paidUntil, _sites[site].countedUntil);
    }

    /// @inheritdoc ISettlement
    function parts() external view returns (address, address) {
        return (address(PAYOUTS), INVOICES);
    }

    /// @inheritdoc ISettlement
    function ledger() external view returns (address) {
        return address(LEDGER);
    }

    /// @inheritdoc ISettlement
    function token() external view returns (address) {
        return address(TOKEN);
    }

    /// @inheritdoc ISettlement
    function requirePayable(address payee) public view {
        if (payee == address(0) || payee == address(this) || payee == address(PAYOUTS) || payee == INVOICES) {
            revert InvalidPayee(payee);
        }
    }

    function _book(bytes32 site, uint40 day, uint96 amount) private {
        _requirePaidByTheDay(site, day);
        if (day > block.timestamp) revert DayNotBegun(day);
        if (amount == 0) revert ZeroAmount();
        if (day >= _sites[site].paidUntil) _sites[site].paidUntil = day + 1 days;
        Receipts storage receipts = _receipts[site][day];
        uint128 before = receipts.received;
        receipts.received = before + amount;
        emit Paid(site, day, msg.sender, amount);
        if (receipts.closed) _credit(site, day, before);
    }

    /// @dev Splits the running total and credits the difference, so that instalments round as one payment would.
    function _credit(bytes32 site, uint40 day, uint256 before) private {
        Receipts storage receipts = _receipts[site][day];
        Split memory was = _splitFeeDown(site, day, before, receipts.powerCredited);
        receipts.powerCredited += _payPower(site, day, before, receipts.received);
        Split memory due = _splitFeeDown(site, day, receipts.received, receipts.powerCredited);

        Terms storage terms = _termsOf(site, day);
        _add(terms.powerPayee, due.power - was.power);
        _add(terms.feePayee, due.fee - was.fee);
        _add(terms.owner, due.owner - was.owner);
        emit Credited(site, day, due.power - was.power, due.fee - was.fee, due.owner - was.owner);
    }

    /// @dev How much of the day's receipts from `before` up to `received` goes to power.
    function _payPower(bytes32 site, uint40 day, uint256 before, uint256 received) private returns (uint96) {
        DatedTerms[] storage dated = _sites[site].terms;
        DatedTerms storage first = dated[dated[_termsBegunBy(site, day) - 1].first];
        uint256 nextHour = LEDGER.nextHour(site);
        uint256 paid = _powerThrough(site, first.fromDay - 1 days, nextHour) + first.powerPaid;
        uint256 owed = Math.saturatingSub(_powerThrough(site, day, nextHour), paid);
        uint256 within = Math.saturatingSub(Math.min(received, _counts[site][day].grossUsdc), before);
        uint256 power = Math.min(within, owed);

        // Rent that is paid into the wrong day must not escape the power of the days that it is for.
        if (received > before + within) {
            uint256 next = _termsBegunBy(site, day);
            uint256 end = Math.min(Billing.dayDown(nextHour), PAYOUTS.invoicedFrom(site));
            if (next < dated.length) end = Math.min(end, dated[next].fromDay);
            if (end > day + 1 days) {
                owed = Math.saturatingSub(_powerThrough(site, end - 1 days, nextHour), paid);
            }
            power += Math.min(received - before - within, owed - power);
            // Or else an invoice could pay for the same power again.
            uint40 until = _sites[site].paidUntil;
            while (until < end && _counts[site][until - 1 days].powerSoFar < paid + power) until += 1 days;
            _sites[site].paidUntil = until;
        }
        first.powerPaid += uint96(power);
        return uint96(power);
    }

    /// @dev The power of all posted hours up to the end of `lastDay`. It counts what has changed since last time.
    function _powerThrough(bytes32 site, uint256 lastDay, uint256 nextHour) private returns (uint88 soFar) {
        Site storage state = _sites[site];
        lastDay = Math.min(lastDay, Billing.dayDown(nextHour - 1));
        uint40 finalUntil = uint40(Math.max(state.finalUntil, state.terms[0].fromDay));
        soFar = _counts[site][Math.min(lastDay, finalUntil - 1 days)].powerSoFar;
        for (uint40 day = finalUntil; day <= lastDay; day += 1 days) {
            Count storage counted = _counts[site][day];
            if (!counted.isWhole || _hasVoid(site, day, counted.lastOfEachKey)) {
                (Day memory one, uint24 lastOfEachKey) = _count(site, day);
                (counted.isWhole, counted.lastOfEachKey) = (day + 1 days <= nextHour, lastOfEachKey);
                (counted.grossUsdc, counted.powerLine) = (uint72(one.grossUsdc), uint64(one.powerLine));
                emit DayCounted(site, day, one.hoursCounted, one.grossUsdc, one.energyWh, one.powerLine);
            }
            soFar += counted.powerLine;
            counted.powerSoFar = soFar;
            if (
                day == finalUntil && counted.isWhole
                    && block.timestamp > LEDGER.getHour(site, day + 23 hours).postedAt + FINALITY
            ) finalUntil += 1 days;
        }
        state.finalUntil = finalUntil;
        if (lastDay >= state.countedUntil) state.countedUntil = uint40(lastDay + 1 days);
    }

    function _take(address payer, uint256 amount) private {
        if (amount == 0) revert ZeroAmount();
        uint256 held = TOKEN.balanceOf(address(this));
        TOKEN.safeTransferFrom(payer, address(this), amount);
        uint256 received = TOKEN.balanceOf(address(this)) - held;
        if (received != amount) revert WrongAmountReceived(amount, received);
    }

    function _withdraw(address payee, address to) private nonReentrant {
        uint256 amount = _credits[payee].amount;
        if (amount == 0) revert ZeroAmount();
        _credits[payee].amount = 0;
        emit Withdrawn(payee, to, amount);
        TOKEN.safeTransfer(to, amount);
    }

    function _welcome(address payee) private {
        requirePayable(payee);
        _credits[payee].isKnown = true;
    }

    function _add(address payee, uint256 amount) private {
        if (amount != 0) _credits[payee] = Credit(_credits[payee].amount + uint248(amount), true);
    }

    /// @dev The day's hours that are posted and not void.
    function _count(bytes32 site, uint40 day) private view returns (Day memory one, uint24 lastOfEachKey) {
        Terms storage terms = _termsOf(site, day);
        uint256 cap = terms.maxWhPerMachineHour;
        address key;
        for (uint24 n; n < 24; ++n) {
            ILedger.PostedHour memory hour = LEDGER.getHour(site, day + n * 1 hours);
            if (hour.postedAt == 0 || hour.voided) continue;
            uint24 bit = uint24(1) << n;
            if (hour.key == key) lastOfEachKey &= ~(bit >> 1);
            (lastOfEachKey, key) = (lastOfEachKey | bit, hour.key);
            one.hoursCounted |= bit;
            one.grossUsdc += hour.summary.grossUsdc;
            one.energyWh += Math.min(hour.summary.energyWh, cap * hour.summary.recordCount);
        }
        one.powerLine = one.energyWh * terms.tariffUsdcPerKwh / 1000;
    }

    function _hasVoid(bytes32 site, uint40 day, uint24 among) private view returns (bool) {
        for (uint40 hour = day; among != 0; (hour, among) = (hour + 1 hours, among >> 1)) {
            if (among & 1 != 0 && LEDGER.getHour(site, hour).voided) return true;
        }
        return false;
    }

    function _requirePaidByTheDay(bytes32 site, uint40 day) private view {
        _termsBegunBy(site, day);
        if (day >= PAYOUTS.invoicedFrom(site)) revert DayInvoiced(site, day);
    }

    function _termsOf(bytes32 site, uint40 day) private view returns (Terms storage) {
        return _sites[site].terms[_termsBegunBy(site, day) - 1].terms;
    }

    function _termsBegunBy(bytes32 site, uint40 day) private view returns (uint256 low) {
        if (day % 1 days != 0) revert NotWholeDay(day);
        DatedTerms[] storage dated = _sites[site].terms;
        uint256 high = dated.length;
        while (low < high) {
            uint256 middle = (low + high) / 2;
            if (dated[middle].fromDay > day) high = middle;
            else low = middle + 1;
        }
        if (low == 0) revert NoTerms(site, day);
    }

    function _paysAlike(Terms storage was, Terms calldata terms) private view returns (bool) {
        return was.owner == terms.owner && was.powerPayee == terms.powerPayee
            && was.feePayee == terms.feePayee && was.feeBps == terms.feeBps;
    }

    function _splitFeeDown(bytes32 site, uint40 day, uint256 received, uint256 power)
        private
        view
        returns (Split memory)
    {
        uint256 fee = (received - power) * _termsOf(site, day).feeBps / BPS;
        return Split(power, fee, received - power - fee);
    }
}
