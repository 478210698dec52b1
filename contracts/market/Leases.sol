// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {ECDSA} from "@openzeppelin/contracts/utils/cryptography/ECDSA.sol";
import {EIP712} from "@openzeppelin/contracts/utils/cryptography/EIP712.sol";
import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

import {IAdmissions} from "../interfaces/IAdmissions.sol";
import {IBillingRule} from "../interfaces/IBillingRule.sol";
import {ILeases} from "../interfaces/ILeases.sol";
import {IMarket} from "../interfaces/IMarket.sol";
import {Extensions} from "../libraries/Extensions.sol";
import {Gpus} from "../libraries/Gpus.sol";
import {LeaseTime} from "../libraries/LeaseTime.sol";
import {BPS, MAX_RATE} from "../libraries/Limits.sol";
import {Quotes} from "../libraries/Quotes.sol";
import {Records} from "../libraries/Records.sol";
import {BillingRule} from "./BillingRule.sol";

/// @title Sledger's leases
/// @notice See `ILeases`. It has no owner, holds no money, and cannot be upgraded.
contract Leases is ILeases, BillingRule, EIP712 {
    using Extensions for Extensions.Term[255];

    /// @dev A `Lease` in one slot. It is found by the ref, so that `idOf` needs no other.
    struct Progress {
        uint32 id;
        // It stays `Waiting` once it has started, which the booking's start shows.
        State state;
        uint24 duration;
        uint24 confirmedSeconds;
        uint32 hoursProved;
        // The worth of the confirmed seconds.
        uint64 earned;
        uint32 revision;
        uint8 extensions;
    }

    // With its extensions. `hoursProved` has a bit for each hour that this touches.
    uint256 private constant LONGEST = 1 days;

    uint48 private immutable MAX_ESCROW;
    uint24 private immutable MAX_DURATION;
    uint24 private immutable QUOTE_LIFE;
    uint24 private immutable READY_TIMEOUT;
    uint16 private immutable FEE_BPS;

    /// @inheritdoc ILeases
    mapping(bytes32 quote => uint256 id) public leaseOf;
    mapping(bytes32 ref => Progress) private _leases;

    constructor(IAdmissions admissions, Terms memory terms_)
        BillingRule(admissions)
        EIP712("Sledger Leases", "1")
    {
        if (
            terms_.maxEscrow == 0 || terms_.maxDuration == 0 || terms_.maxDuration > LONGEST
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
        (bytes32 digest, uint48 escrow) = _checked(quote);
        uint40 readyBy = uint40(block.timestamp) + READY_TIMEOUT;
        IMarket.Admission memory admission = ADMISSIONS.enter(quote.machineId, readyBy + quote.duration);
        _requireSigned(digest, signature, admission);

        // Until it is ready it ends at the deadline, so a silent provider ties up no GPU.
        id = MARKET.open(
            IMarket.Request(msg.sender, quote.machineId, quote.gpus, quote.rate, escrow, 0, readyBy),
            admission
        );
        leaseOf[digest] = id;
        Progress storage lease = _leases[_ref(id)];
        (lease.id, lease.state, lease.duration, lease.revision) =
        (uint32(id), State.Waiting, uint24(quote.duration), uint32(admission.revision));
        emit LeaseOpened(id, digest, escrow, readyBy);
    }

    /// @inheritdoc ILeases
    function reportReady(uint256 id) external {
        MARKET.begin(id, msg.sender, _leases[_ref(id)].duration);
    }

    /// @inheritdoc ILeases
    function extend(uint256 id, Quote calldata quote, bytes calldata signature) external {
        IMarket.Standing memory booking = _openBooking(id);
        Progress storage lease = _leases[_ref(id)];
        (bytes32 digest,) = _checked(quote);
        uint256 until = booking.end + quote.duration;
        (bytes32 machineId, IMarket.Admission memory admission) = _readmit(booking, until, lease.extensions);
        lease.revision = uint32(admission.revision);
        if (until - booking.start > LONGEST) revert NotExtendable(id);
        if (quote.machineId != machineId || quote.gpus != MARKET.getBooking(id).gpus) {
            revert QuoteForOtherGpus(id);
        }
        _requireSigned(digest, signature, admission);

        uint256 escrowBefore = _escrow(booking, lease);
        _extensions[id].add(_schedule(booking, lease), lease.duration, quote.rate, 0);
        ++lease.extensions;
        lease.duration += uint24(quote.duration);
        leaseOf[digest] = id;
        uint256 added = _escrow(booking, lease) - escrowBefore;
        emit LeaseExtended(id, digest, added, uint40(until));
        MARKET.extend(id, until, added);
    }

    /// @inheritdoc ILeases
    function end(uint256 id) external {
        IMarket.Standing memory booking = _openBooking(id);
        if (msg.sender != booking.renter && !MARKET.speaksFor(uint32(booking.offerId), msg.sender)) {
            revert NotParty(id, msg.sender);
        }
        Progress storage lease = _leases[_ref(id)];
        if (booking.start == 0) return _refund(booking, State.Cancelled);
        _endBy(booking, block.timestamp);
        _pay(booking, lease, lease.earned);
    }

    /// @inheritdoc ILeases
    function expire(uint256 id) external {
        IMarket.Standing memory booking = _openBooking(id);
        if (booking.start != 0) revert AlreadyReady(id);
        if (block.timestamp < booking.end) revert NotExpired(id, uint40(booking.end));
        _refund(booking, State.Expired);
    }

    /// @inheritdoc ILeases
    function getLease(uint256 id) external view returns (Lease memory) {
        Progress storage lease = _leases[_ref(id)];
        IMarket.Standing memory booking = MARKET.standingOf(id);
        uint256 charged = _costDown(booking, lease.earned);
        return Lease({
            state: lease.state == State.Waiting && booking.start != 0 ? State.Started : lease.state,
            duration: lease.duration,
            confirmedSeconds: lease.confirmedSeconds,
            hoursProved: lease.hoursProved,
            escrow: uint48(_escrow(booking, lease)),
            charged: uint48(charged),
            fee: uint48(_feeDown(charged))
        });
    }

    /// @inheritdoc ILeases
    function terms() external view returns (Terms memory) {
        return Terms(MAX_ESCROW, MAX_DURATION, QUOTE_LIFE, READY_TIMEOUT, FEE_BPS);
    }

    /// @inheritdoc IBillingRule
    function idOf(bytes32 ref) public view override(BillingRule, IBillingRule) returns (uint256) {
        return _leases[ref].id;
    }

    /// @inheritdoc ILeases
    function quoteHash(Quote calldata quote) public view returns (bytes32) {
        return _hashTypedDataV4(Quotes.structHash(quote));
    }

    function _judge(
        IMarket.Standing memory booking,
        IMarket.Backing memory backing,
        uint256 firstHour,
        uint256[] calldata gpuMinutes
    ) internal override {
        Progress storage lease = _leases[_ref(booking.id)];
        if (booking.start == 0) return _settle(booking);
        (uint256 forcedEnd,) = _applyForcedEnd(backing, lease.revision);
        _endBy(booking, forcedEnd);

        uint256 earnedBefore = lease.earned;
        for (uint256 i; i < gpuMinutes.length; ++i) {
            // The hour is over, so the lease's part of it can no longer change.
            uint256 hour = firstHour + i * 1 hours;
            (uint256 from, uint256 to) = _undecidedPart(booking, lease, hour);
            if (from == to) continue;
            uint256 confirmed = LeaseTime.confirmed(from, to, gpuMinutes[i], booking.gpuCount);
            // A lease lasts a day at most, and each second of it is confirmed once.
            unchecked {
                uint256 worth = _worth(booking, lease, from, to) * confirmed / (to - from);
                uint256 proved = 1 << (hour / 1 hours - booking.start / 1 hours);
                (lease.hoursProved, lease.confirmedSeconds, lease.earned) =
                (
                    uint32(lease.hoursProved | proved),
                    uint24(lease.confirmedSeconds + confirmed),
                    uint64(lease.earned + worth)
                );
            }
            emit HourConfirmed(booking.id, uint64(hour), confirmed);
        }
        _pay(booking, lease, earnedBefore);
    }

    function _settle(IMarket.Standing memory booking) internal override {
        Progress storage lease = _leases[_ref(booking.id)];
        (uint256 forcedEnd,) = _applyForcedEnd(MARKET.backingOf(booking.id), lease.revision);
        _endBy(booking, forcedEnd);
        if (booking.start != 0) _pay(booking, lease, lease.earned);
        else if (block.timestamp >= booking.end) _refund(booking, State.Expired);
    }

    function _due(IMarket.Standing memory booking, IMarket.Backing memory backing)
        internal
        view
        override
        returns (Due memory due)
    {
        Progress storage lease = _leases[_ref(booking.id)];
        (uint256 forcedEnd,,) = _forcedEnd(backing, lease.revision);
        due.needsSettling = _endBy(booking, forcedEnd);
        if (booking.start == 0) {
            due.needsSettling = block.timestamp >= booking.end;
            return due;
        }
        due.firstHour = uint40(booking.start - booking.start % 1 hours);
        uint256 until = Math.min(booking.end, _thisHour());
        for (uint256 n; due.firstHour + n * 1 hours < until; ++n) {
            (uint256 from, uint256 to) = _undecidedPart(booking, lease, due.firstHour + n * 1 hours);
            if (from != to) due.unproved |= 1 << n;
        }
        uint256 undecided = _undecidedWorth(booking, lease);
        if (undecided == 0 || _kept(booking, lease, undecided) < booking.locked) due.needsSettling = true;
    }

    function _extensionCount(uint256 id) internal view override returns (uint256) {
        return _leases[_ref(id)].extensions;
    }

    /// @dev Pays up to the running total, and keeps locked only what the undecided seconds could add to it.
    function _pay(IMarket.Standing memory booking, Progress storage lease, uint256 earnedBefore) private {
        (uint256 chargedBefore, uint256 charged) =
            (_costDown(booking, earnedBefore), _costDown(booking, lease.earned));
        uint256 undecided = _undecidedWorth(booking, lease);
        IMarket.Update memory update;
        update.end = booking.end;
        // Neither the fee nor the rest falls as the charge rises.
        unchecked {
            update.fee = _feeDown(charged) - _feeDown(chargedBefore);
            update.paid = charged - chargedBefore - update.fee;
        }
        update.kept = _kept(booking, lease, undecided);
        update.closes = undecided == 0;
        if (update.closes) {
            lease.state = State.Settled;
            _receipt(booking, State.Settled, lease.confirmedSeconds, charged);
        }
        MARKET.update(booking.id, update);
    }

    function _refund(IMarket.Standing memory booking, State state) private {
        _leases[_ref(booking.id)].state = state;
        _receipt(booking, state, 0, 0);
        MARKET.update(booking.id, IMarket.Update(booking.end, 0, 0, 0, 0, true));
    }

    function _receipt(IMarket.Standing memory booking, State state, uint256 runtime, uint256 charged)
        private
    {
        string memory model = MARKET.modelOf(uint32(booking.offerId));
        emit Receipt(booking.id, state, model, booking.gpuCount, runtime, charged, _feeDown(charged));
    }

    function _checked(Quote calldata quote) private view returns (bytes32 digest, uint48) {
        digest = quoteHash(quote);
        if (leaseOf[digest] != 0) revert QuoteUsed(leaseOf[digest]);
        if (msg.sender != quote.renter) revert NotQuotedRenter(quote.renter, msg.sender);
        uint256 expiresAt = uint256(quote.issuedAt) + QUOTE_LIFE;
        if (block.timestamp < quote.issuedAt || block.timestamp >= expiresAt) {
            revert QuoteNotCurrent(quote.issuedAt, uint40(expiresAt));
        }
        if (quote.duration == 0 || quote.duration > MAX_DURATION) {
            revert InvalidDuration(quote.duration, MAX_DURATION);
        }
        uint256 escrow = Records.chargeDown(quote.duration * Gpus.count(quote.gpus), quote.rate);
        uint256 limit = Math.min(quote.maxCost, MAX_ESCROW);
        if (escrow == 0 || escrow > limit) revert InvalidEscrow(escrow, limit);
        if (quote.rate > MAX_RATE) revert InvalidRate(quote.rate);
        return (digest, uint48(escrow));
    }

    function _requireSigned(bytes32 digest, bytes calldata signature, IMarket.Admission memory admission)
        private
        view
    {
        (address signer,,) = ECDSA.tryRecoverCalldata(digest, signature);
        if (signer != admission.provider && !MARKET.speaksFor(uint32(admission.offerId), signer)) {
            revert QuoteNotSigned();
        }
    }

    /// @dev The lease's part of the hour, if a tally could still confirm any of it. Otherwise an empty one.
    function _undecidedPart(IMarket.Standing memory booking, Progress storage lease, uint256 hour)
        private
        view
        returns (uint256 from, uint256 to)
    {
        (from, to) = LeaseTime.partIn(booking.start, booking.end, hour);
        if (
            LeaseTime.instants(from, to) == 0 || hour < _oldestOpenHour()
                || lease.hoursProved >> (hour / 1 hours - booking.start / 1 hours) & 1 == 1
        ) to = from;
    }

    function _undecidedWorth(IMarket.Standing memory booking, Progress storage lease)
        private
        view
        returns (uint256 total)
    {
        unchecked {
            for (uint256 hour = booking.start - booking.start % 1 hours; hour < booking.end; hour += 1 hours) {
                (uint256 from, uint256 to) = _undecidedPart(booking, lease, hour);
                if (from != to) total += _worth(booking, lease, from, to);
            }
        }
    }

    function _worth(IMarket.Standing memory booking, Progress storage lease, uint256 from, uint256 to)
        private
        view
        returns (uint256)
    {
        if (lease.extensions == 0) return booking.rate * (to - from);
        Extensions.Term[255] storage later = _extensions[booking.id];
        Extensions.Schedule memory schedule = _schedule(booking, lease);
        return later.worth(schedule, to - booking.start) - later.worth(schedule, from - booking.start);
    }

    function _escrow(IMarket.Standing memory booking, Progress storage lease) private view returns (uint256) {
        return _costDown(booking, _wholeWorth(booking, lease));
    }

    function _wholeWorth(IMarket.Standing memory booking, Progress storage lease)
        private
        view
        returns (uint256)
    {
        return _worth(booking, lease, booking.start, booking.start + lease.duration);
    }

    function _feeDown(uint256 charged) private view returns (uint256) {
        unchecked {
            return charged * FEE_BPS / BPS;
        }
    }

    /// @dev What is lost is released rounded down, as an extension's escrow counts on.
    function _kept(IMarket.Standing memory booking, Progress storage lease, uint256 undecided)
        private
        view
        returns (uint256)
    {
        if (undecided == 0) return 0;
        (uint256 whole, uint256 earned) = (_wholeWorth(booking, lease), lease.earned);
        return _costDown(booking, whole) - _costDown(booking, whole - earned - undecided)
            - _costDown(booking, earned);
    }

    function _endBy(IMarket.Standing memory booking, uint256 time) private pure returns (bool isSooner) {
        time = Math.max(time, booking.start);
        isSooner = time < booking.end;
        if (isSooner) booking.end = time;
    }

    function _costDown(IMarket.Standing memory booking, uint256 worth) private pure returns (uint256) {
        // Worth has 64 bits, and there are at most 64 GPUs.
        unchecked {
            return worth * booking.gpuCount / 1 hours;
        }
    }

    function _schedule(IMarket.Standing memory booking, Progress storage lease)
        private
        view
        returns (Extensions.Schedule memory)
    {
        return Extensions.Schedule(booking.rate, lease.extensions);
    }
}
