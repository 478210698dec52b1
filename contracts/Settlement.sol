// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {Ownable} from "@openzeppelin/contracts/access/Ownable.sol";
import {IERC20Metadata} from "@openzeppelin/contracts/token/ERC20/extensions/IERC20Metadata.sol";
import {SafeERC20} from "@openzeppelin/contracts/token/ERC20/utils/SafeERC20.sol";
import {ReentrancyGuardTransient} from "@openzeppelin/contracts/utils/ReentrancyGuardTransient.sol";
import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

import {ILedger} from "./interfaces/ILedger.sol";
import {IRegistry} from "./interfaces/IRegistry.sol";
import {ISettlement} from "./interfaces/ISettlement.sol";
import {BPS, MAX_WATTS} from "./libraries/Limits.sol";

/// @title Sledger's daily settlement
/// @notice See `ISettlement`. It has no owner of its own and cannot be upgraded.
contract Settlement is ISettlement, ReentrancyGuardTransient {
    using SafeERC20 for IERC20Metadata;

    struct Period {
        uint40 fromDay;
        Terms terms;
    }

    /// @dev A day, in two slots. Twenty-four hours' totals fit, whatever was posted.
    struct Book {
        bool closed;
        uint24 hoursCounted;
        uint48 energyWh;
        uint72 grossUsdc;
        uint72 powerLine;
        uint128 received;
    }

    uint256 private constant MAX_TARIFF = 100e6;
    // Twice the outage that a custodian is built to outlast.
    uint40 private constant CLOSING_TIMEOUT = 14 days;
    uint24 private constant EVERY_HOUR = type(uint24).max;

    ILedger private immutable LEDGER;
    IRegistry private immutable REGISTRY;
    IERC20Metadata private immutable TOKEN;

    /// @inheritdoc ISettlement
    mapping(address payee => uint256) public creditOf;
    mapping(bytes32 site => Period[]) private _periods;
    mapping(bytes32 site => mapping(uint256 day => Book)) private _books;

    constructor(ILedger ledger_, IERC20Metadata token_) {
        uint8 decimals = token_.decimals();
        if (decimals != 6) revert WrongDecimals(decimals);
        LEDGER = ledger_;
        REGISTRY = IRegistry(ledger_.registry());
        TOKEN = token_;
    }

    /// @inheritdoc ISettlement
    function setTerms(bytes32 site, uint40 fromDay, Terms calldata terms) external {
        if (msg.sender != Ownable(address(REGISTRY)).owner()) revert NotGovernance(msg.sender);
        if (fromDay % 1 days != 0) revert NotWholeDay(fromDay);
        _requirePayable(terms.owner);
        _requirePayable(terms.powerPayee);
        _requirePayable(terms.feePayee);
        if (
            terms.tariffUsdcPerKwh > MAX_TARIFF || terms.maxWhPerMachineHour > MAX_WATTS || terms.feeBps > BPS
        ) {
            revert TermsAboveLimit();
        }

        uint40 siteDay = _dayOf(REGISTRY.getSite(site).firstHour);
        uint40 tomorrow = _dayOf(block.timestamp) + 1 days;
        if (fromDay < tomorrow) fromDay = tomorrow;
        if (fromDay < siteDay) fromDay = siteDay;

        // Only the last period can be one that has not begun.
        Period[] storage periods = _periods[site];
        if (periods.length != 0 && periods[periods.length - 1].fromDay >= tomorrow) periods.pop();
        periods.push(Period(fromDay, terms));
        emit TermsSet(site, fromDay, terms);
    }

    /// @inheritdoc ISettlement
    function pay(bytes32 site, Payment[] calldata payments) external nonReentrant {
        uint256 total;
        for (uint256 i; i < payments.length; ++i) {
            _book(site, payments[i].day, payments[i].amount);
            total += payments[i].amount;
        }
        if (total == 0) revert ZeroAmount();

        uint256 held = TOKEN.balanceOf(address(this));
        TOKEN.safeTransferFrom(msg.sender, address(this), total);
        uint256 received = TOKEN.balanceOf(address(this)) - held;
        if (received != total) revert WrongAmountReceived(total, received);
    }

    /// @inheritdoc ISettlement
    function closeDay(bytes32 site, uint40 day) external {
        Terms storage terms = _termsOf(site, day);
        Book memory book = _books[site][day];
        if (book.closed) return;
        // Hours have no gaps, so the last one speaks for the day.
        uint40 timeout = day + 1 days + CLOSING_TIMEOUT;
        if (block.timestamp < timeout && LEDGER.getHour(site, day + 23 hours).postedAt == 0) {
            revert DayNotPosted(day, timeout);
        }

        book = _count(site, day, terms, EVERY_HOUR, book.received);
        _close(site, day, book);
        if (book.received != 0) _credit(site, day, terms, book.powerLine, 0, book.received);
    }

    /// @inheritdoc ISettlement
    function recountDay(bytes32 site, uint40 day) external {
        Book memory old = _books[site][day];
        if (!old.closed) revert DayNotClosed(day);
        Book memory book = _count(site, day, _termsOf(site, day), old.hoursCounted, old.received);
        if (book.hoursCounted == old.hoursCounted) revert NothingVoid(day);

        // With this floor, the receipts so far split as they did.
        uint256 powerCredited = Math.min(old.received, old.powerLine);
        if (book.powerLine < powerCredited) book.powerLine = uint72(powerCredited);
        _close(site, day, book);
    }

    /// @inheritdoc ISettlement
    function withdraw(address to) external nonReentrant {
        _requirePayable(to);
        uint256 amount = creditOf[msg.sender];
        if (amount == 0) revert ZeroAmount();
        creditOf[msg.sender] = 0;
        emit Withdrawn(msg.sender, to, amount);
        TOKEN.safeTransfer(to, amount);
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
            shown[i] = _show(site, day);
            day += 1 days;
        }
    }

    /// @inheritdoc ISettlement
    function getTerms(bytes32 site, uint40 day) external view returns (Terms memory) {
        return _termsOf(site, day);
    }

    /// @inheritdoc ISettlement
    function firstDayOf(bytes32 site) external view returns (uint40) {
        return _periods[site].length == 0 ? 0 : _periods[site][0].fromDay;
    }

    /// @inheritdoc ISettlement
    function ledger() external view returns (address) {
        return address(LEDGER);
    }

    /// @inheritdoc ISettlement
    function token() external view returns (address) {
        return address(TOKEN);
    }

    function _book(bytes32 site, uint40 day, uint96 amount) private {
        Terms storage terms = _termsOf(site, day);
        if (day > block.timestamp) revert DayNotBegun(day);
        if (amount == 0) revert ZeroAmount();
        Book storage book = _books[site][day];
        uint128 before = book.received;
        book.received = before + amount;
        emit Paid(site, day, msg.sender, amount);
        if (book.closed) _credit(site, day, terms, book.powerLine, before, before + amount);
    }

    function _close(bytes32 site, uint40 day, Book memory book) private {
        book.closed = true;
        _books[site][day] = book;
        emit DayCounted(site, day, book.hoursCounted, book.grossUsdc, book.energyWh, book.powerLine);
    }

    /// @dev Splits the running total and credits the difference, so that instalments round as one payment would.
    function _credit(
        bytes32 site,
        uint40 day,
        Terms storage terms,
        uint256 powerLine,
        uint256 before,
        uint256 received
    ) private {
        Split memory was = _splitFeeDown(before, powerLine, terms.feeBps);
        Split memory due = _splitFeeDown(received, powerLine, terms.feeBps);
        creditOf[terms.powerPayee] += due.power - was.power;
        creditOf[terms.feePayee] += due.fee - was.fee;
        creditOf[terms.owner] += due.owner - was.owner;
        emit Credited(site, day, due.power - was.power, due.fee - was.fee, due.owner - was.owner);
    }

    function _show(bytes32 site, uint40 day) private view returns (Day memory) {
        Terms storage terms = _termsOf(site, day);
        Book memory book = _books[site][day];
        if (!book.closed) book = _count(site, day, terms, EVERY_HOUR, book.received);
        return Day({
            closed: book.closed,
            hoursCounted: book.hoursCounted,
            grossUsdc: book.grossUsdc,
            energyWh: book.energyWh,
            powerLine: book.powerLine,
            received: book.received,
            gap: int256(uint256(book.grossUsdc)) - int256(uint256(book.received)),
            credited: _splitFeeDown(book.closed ? book.received : 0, book.powerLine, terms.feeBps)
        });
    }

    /// @dev An open book of those hours in `among` that are posted and not void.
    function _count(bytes32 site, uint40 day, Terms storage terms, uint24 among, uint128 received)
        private
        view
        returns (Book memory book)
    {
        uint256 cap = terms.maxWhPerMachineHour;
        for (uint24 n; n < 24; ++n) {
            uint24 bit = uint24(1) << n;
            if (among & bit == 0) continue;
            ILedger.PostedHour memory hour = LEDGER.getHour(site, day + n * 1 hours);
            if (hour.postedAt == 0 || hour.voided) continue;
            book.hoursCounted |= bit;
            book.grossUsdc += hour.summary.grossUsdc;
            book.energyWh += uint48(Math.min(hour.summary.energyWh, cap * hour.summary.recordCount));
        }
        book.powerLine = uint72(uint256(book.energyWh) * terms.tariffUsdcPerKwh / 1000);
        book.received = received;
    }

    function _termsOf(bytes32 site, uint40 day) private view returns (Terms storage) {
        if (day % 1 days != 0) revert NotWholeDay(day);
        Period[] storage periods = _periods[site];
        // Finds how many periods begin on or before the day.
        (uint256 low, uint256 high) = (0, periods.length);
        while (low < high) {
            uint256 middle = (low + high) / 2;
            if (periods[middle].fromDay > day) high = middle;
            else low = middle + 1;
        }
        if (low == 0) revert NoTerms(site, day);
        return periods[low - 1].terms;
    }

    function _requirePayable(address payee) private view {
        if (payee == address(0) || payee == address(this)) revert InvalidPayee(payee);
    }

    function _splitFeeDown(uint256 received, uint256 powerLine, uint256 feeBps)
        private
        pure
        returns (Split memory split)
    {
        split.power = Math.min(received, powerLine);
        split.fee = (received - split.power) * feeBps / BPS;
        split.owner = received - split.power - split.fee;
    }

    function _dayOf(uint256 time) private pure returns (uint40) {
        return uint40(time - time % 1 days);
    }
}
