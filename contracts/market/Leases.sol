// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {ECDSA} from "@openzeppelin/contracts/utils/cryptography/ECDSA.sol";
import {EIP712} from "@openzeppelin/contracts/utils/cryptography/EIP712.sol";
import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

import {IBillingRule} from "../interfaces/IBillingRule.sol";
import {ILeases} from "../interfaces/ILeases.sol";
import {ILedger} from "../interfaces/ILedger.sol";
import {IMarket} from "../interfaces/IMarket.sol";
import {Claim, LeaseLine} from "../interfaces/Types.sol";
import {Gpus} from "../libraries/Gpus.sol";
import {LeaseTime} from "../libraries/LeaseTime.sol";
import {BPS} from "../libraries/Limits.sol";
import {Quotes} from "../libraries/Quotes.sol";
import {Records} from "../libraries/Records.sol";
import {BillingRule} from "./BillingRule.sol";
import {MarketPart} from "./MarketPart.sol";

/// @title Sledger's leases
/// @notice See `ILeases`. It has no owner, holds no money, and cannot be upgraded.
contract Leases is ILeases, BillingRule, EIP712 {
    using Gpus for uint64;

    uint48 private immutable MAX_ESCROW;
    uint24 private immutable MAX_DURATION;
    uint24 private immutable QUOTE_LIFE;
    uint24 private immutable READY_TIMEOUT;
    uint16 private immutable FEE_BPS;

    /// @inheritdoc ILeases
    mapping(bytes32 quote => uint256 id) public leaseOf;
    mapping(uint256 id => Lease) private _leases;

    constructor(IMarket market_, ILedger ledger_, Terms memory terms_)
        MarketPart(market_, ledger_)
        EIP712("Sledger Leases", "1")
    {
        if (
            terms_.maxEscrow == 0 || terms_.maxDuration == 0 || terms_.maxDuration > 1 days
                || terms_.quoteLife == 0 || terms_.readyTimeout == 0 || terms_.feeBps > BPS
        ) revert InvalidTerms();
        MAX_ESCROW = terms_.maxEscrow;
        MAX_DURATION = terms_.maxDuration;
        QUOTE_LIFE = terms_.quoteLife;
        READY_TIMEOUT = terms_.readyTimeout;
        FEE_BPS = terms_.feeBps;
    }

    /// @inheritdoc ILeases
    function open(Quote calldata quote, bytes calldata signature) external returns (uint256 id) {
        bytes32 digest = quoteHash(quote);
        uint40 readyBy = uint40(block.timestamp) + READY_TIMEOUT;
        if (leaseOf[digest] != 0) revert QuoteUsed(leaseOf[digest]);
        uint48 escrow = _checkedEscrow(quote);
        (uint32 offerId,,) = MARKET.availability(quote.machineId, readyBy + quote.duration);
        (address signer,,) = ECDSA.tryRecoverCalldata(digest, signature);
        if (!MARKET.speaksFor(offerId, signer)) revert QuoteNotSigned();

        // Until it is ready it ends at the deadline, so a silent provider ties up no GPU.
        id = MARKET.open(
            IMarket.Request(msg.sender, quote.machineId, quote.gpus, quote.rate, escrow, 0, readyBy)
        );
        leaseOf[digest] = id;
        _leases[id] = Lease(State.Waiting, uint24(quote.duration), 0, 0, escrow, 0, 0);
        emit LeaseOpened(id, digest, escrow, readyBy);
    }

    /// @inheritdoc ILeases
    function reportReady(uint256 id) external {
        IMarket.Booking memory booking = _waiting(id);
        if (!MARKET.speaksFor(booking.offerId, msg.sender)) revert NotParty(id, msg.sender);
        if (block.timestamp >= booking.end) revert ReadyTooLate(id, booking.end);
        Lease storage lease = _leases[id];
        lease.state = State.Started;
        MARKET.reschedule(id, uint40(block.timestamp), uint40(block.timestamp) + lease.duration);
    }

    /// @inheritdoc ILeases
    function end(uint256 id) external {
        IMarket.Booking memory booking = _openBooking(id);
        if (msg.sender != booking.renter && !MARKET.speaksFor(booking.offerId, msg.sender)) {
            revert NotParty(id, msg.sender);
        }
        if (_leases[id].state == State.Waiting) return _finish(id, booking, State.Cancelled);
        if (block.timestamp < booking.end) {
            booking.end = uint40(block.timestamp);
            MARKET.reschedule(id, booking.start, booking.end);
        }
        _settle(id, booking);
    }

    /// @inheritdoc IBillingRule
    function prove(uint256 id, Claim calldata claim, LeaseLine[] calldata lines) external {
        IMarket.Booking memory booking = _openBooking(id);
        Lease storage lease = _leases[id];
        if (lease.state != State.Started) revert NotReady(id);
        uint256 gpuSeconds = _provedGpuSeconds(id, booking.machineId, claim, lines);
        // The hour is posted and so is over: the lease's part of it can no longer change.
        uint64 hourStart = claim.record.hourStart;
        (uint256 from, uint256 to) = LeaseTime.partIn(booking.start, booking.end, hourStart);
        if (from == to) revert HourNotBooked(id, hourStart);

        uint32 bit = _bitOf(booking, hourStart);
        if (lease.hoursProved & bit != 0) revert AlreadyProved(id, hourStart);
        uint256 confirmed = LeaseTime.confirmed(from, to, gpuSeconds, booking.gpus.count());
        lease.hoursProved |= bit;
        lease.confirmedSeconds += uint24(confirmed);
        emit HourConfirmed(id, hourStart, confirmed);
        _settle(id, booking);
    }

    /// @inheritdoc IBillingRule
    function settle(uint256 id) external {
        if (_leases[id].state == State.Waiting) expire(id);
        else _settle(id, _openBooking(id));
    }

    /// @inheritdoc ILeases
    function getLease(uint256 id) external view returns (Lease memory) {
        return _leases[id];
    }

    /// @inheritdoc ILeases
    function terms() external view returns (Terms memory) {
        return Terms(MAX_ESCROW, MAX_DURATION, QUOTE_LIFE, READY_TIMEOUT, FEE_BPS);
    }

    /// @inheritdoc ILeases
    function expire(uint256 id) public {
        IMarket.Booking memory booking = _waiting(id);
        if (block.timestamp < booking.end) revert NotExpired(id, booking.end);
        _finish(id, booking, State.Expired);
    }

    /// @inheritdoc ILeases
    function quoteHash(Quote calldata quote) public view returns (bytes32) {
        return _hashTypedDataV4(Quotes.structHash(quote));
    }

    /// @dev Pays up to the running total, and keeps locked only what the undecided seconds could add to it.
    function _settle(uint256 id, IMarket.Booking memory booking) private {
        Lease storage lease = _leases[id];
        uint256 undecided = _undecidedSeconds(booking, lease.hoursProved);
        uint48 charged = _costDown(booking, lease.confirmedSeconds);
        uint48 fee = uint48(uint256(charged) * FEE_BPS / BPS);
        (uint48 newCharge, uint48 newFee) = (charged - lease.charged, fee - lease.fee);
        uint48 kept = _costDown(booking, lease.confirmedSeconds + undecided) - charged;

        (lease.charged, lease.fee) = (charged, fee);
        MARKET.unlock(id, newCharge - newFee, newFee, booking.locked - newCharge - kept);
        if (undecided == 0) _finish(id, booking, State.Settled);
    }

    function _finish(uint256 id, IMarket.Booking memory booking, State state) private {
        Lease storage lease = _leases[id];
        lease.state = state;
        string memory model = MARKET.getOffer(booking.offerId).model;
        emit Receipt(id, state, model, booking.gpus.count(), lease.confirmedSeconds, lease.charged, lease.fee);
        MARKET.close(id);
    }

    function _checkedEscrow(Quote calldata quote) private view returns (uint48) {
        if (msg.sender != quote.renter) revert NotQuotedRenter(quote.renter, msg.sender);
        uint256 expiresAt = uint256(quote.issuedAt) + QUOTE_LIFE;
        if (block.timestamp < quote.issuedAt || block.timestamp >= expiresAt) {
            revert QuoteNotCurrent(quote.issuedAt, uint40(expiresAt));
        }
        if (quote.duration == 0 || quote.duration > MAX_DURATION) {
            revert InvalidDuration(quote.duration, MAX_DURATION);
        }
        uint256 escrow = Records.chargeDown(uint256(quote.duration) * quote.gpus.count(), quote.rate);
        uint256 limit = Math.min(quote.maxCost, MAX_ESCROW);
        if (escrow == 0 || escrow > limit) revert InvalidEscrow(escrow, limit);
        return uint48(escrow);
    }

    /// @dev Those in hours that have no evidence, and could still get it.
    function _undecidedSeconds(IMarket.Booking memory booking, uint32 hoursProved)
        private
        view
        returns (uint256 total)
    {
        for (uint256 hour = booking.start - booking.start % 1 hours; hour < booking.end; hour += 1 hours) {
            if (hoursProved & _bitOf(booking, hour) != 0 || _isOverdue(hour)) continue;
            (uint256 from, uint256 to) = LeaseTime.partIn(booking.start, booking.end, hour);
            total += to - from;
        }
    }

    function _waiting(uint256 id) private view returns (IMarket.Booking memory booking) {
        booking = _openBooking(id);
        if (_leases[id].state != State.Waiting) revert AlreadyReady(id);
    }

    /// @dev It fits, since no more seconds are ever asked about than were escrowed.
    function _costDown(IMarket.Booking memory booking, uint256 runtime) private pure returns (uint48) {
        return uint48(Records.chargeDown(runtime * booking.gpus.count(), booking.rate));
    }

    function _bitOf(IMarket.Booking memory booking, uint256 hourStart) private pure returns (uint32) {
        return uint32(1) << uint8(hourStart / 1 hours - booking.start / 1 hours);
    }
}
