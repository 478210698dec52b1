// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

import {IAdmissions} from "../interfaces/IAdmissions.sol";
import {IBillingRule} from "../interfaces/IBillingRule.sol";
import {IMarket} from "../interfaces/IMarket.sol";
import {IRentals} from "../interfaces/IRentals.sol";
import {Extensions} from "../libraries/Extensions.sol";
import {Gpus} from "../libraries/Gpus.sol";
import {LeaseTime} from "../libraries/LeaseTime.sol";
import {BPS} from "../libraries/Limits.sol";
import {Pricing} from "../libraries/Pricing.sol";
import {Tallies} from "../libraries/Tallies.sol";
import {Verdicts} from "../libraries/Verdicts.sol";
import {BillingRule} from "./BillingRule.sol";

/// @title Sledger's rentals
/// @notice See `IRentals`. It has no owner, holds no money, and cannot be upgraded.
contract Rentals is IRentals, BillingRule {
    using Extensions for Extensions.Term[255];
    using Verdicts for uint256[512];

    /// @dev All that a claim changes, in one slot.
    struct Progress {
        uint16 epochs;
        uint16 settled;
        uint16 missed;
        // None from `newest` on has a verdict. Each before `oldest` has, which is `Settled` unless it is stored.
        uint16 oldest;
        uint16 newest;
        // Seconds from the start to the end.
        uint32 length;
        uint64 paid;
        uint32 revision;
        uint8 extensions;
        Closure ending;
        // Governance ended it at a time that is not known, so a missed hour may be no fault.
        bool isExcused;
    }

    struct Extras {
        uint8 noticeHours;
        // What the first term's length took off the rate.
        uint40 discount;
        uint64 heldDiscount;
        uint64 penalty;
    }

    /// @dev A rental while a call works on it. `_commit` stores it.
    struct Work {
        IMarket.Standing booking;
        address provider;
        Progress rental;
        Extensions.Schedule schedule;
        uint256 paid;
        uint256 released;
        uint256 penalty;
    }

    struct Spending {
        uint40 since;
        uint128 amount;
    }

    // For one call.
    uint256 private constant MOST_TIMED_OUT = 336;

    uint8 private immutable SLA_MINUTES;
    uint8 private immutable MAX_MISSES;
    uint16 private immutable PENALTY_BPS;

    mapping(bytes32 ref => uint256 id) private _ids;
    mapping(uint256 id => Progress) private _rentals;
    mapping(uint256 id => Extras) private _extras;
    mapping(uint256 id => uint256[512]) private _verdicts;
    mapping(address provider => TrackRecord) private _records;
    mapping(bytes32 site => mapping(address provider => Spending)) private _spentByAgent;

    constructor(IAdmissions admissions, Terms memory terms_, uint16 penaltyBps_) BillingRule(admissions) {
        if (terms_.slaMinutes == 0 || terms_.slaMinutes > 60 || terms_.maxMisses == 0 || penaltyBps_ > BPS) {
            revert InvalidTerms();
        }
        SLA_MINUTES = terms_.slaMinutes;
        MAX_MISSES = terms_.maxMisses;
        PENALTY_BPS = penaltyBps_;
    }

    /// @inheritdoc IRentals
    function book(
        bytes32 machineId,
        uint64 gpus,
        uint16 epochs,
        uint64 maxTotal,
        uint40 latestStart,
        uint8 noticeHours
    ) external returns (uint256 id) {
        uint40 start = uint40(_thisHour() + 1 hours);
        uint32 length = uint32(epochs) * 1 hours;
        IMarket.Admission memory admission = ADMISSIONS.enter(machineId, start + length);
        (uint64 rate, uint64 discount,) = _rates(admission.offerId, epochs);
        uint64 total = _checkedTotal(rate, Gpus.count(gpus), epochs, maxTotal);
        if (start > latestStart) revert StartTooLate(start, latestStart);
        (uint8 offered,) = MARKET.detailsOf(uint32(admission.offerId));
        if (offered != noticeHours) revert NoticeChanged(offered, noticeHours);

        id = MARKET.open(
            IMarket.Request(msg.sender, machineId, gpus, rate, total, start, start + length), admission
        );
        _ids[_ref(id)] = id;
        Progress storage rental = _rentals[id];
        (rental.epochs, rental.length, rental.revision) = (epochs, length, uint32(admission.revision));
        _extras[id] = Extras(noticeHours, uint40(discount), 0, 0);
        emit RentalBooked(id, start, epochs, total / epochs);
    }

    /// @inheritdoc IRentals
    function extend(uint256 id, uint16 epochs, uint64 maxTotal) external {
        IMarket.Standing memory booking = _openBooking(id);
        Progress storage rental = _rentals[id];
        uint256 until = booking.end + uint256(epochs) * 1 hours;
        (, IMarket.Admission memory admission) = _readmit(booking, until, rental.extensions);
        rental.revision = uint32(admission.revision);
        (uint64 rate, uint64 discount, uint256 maxEpochs) = _rates(booking.offerId, epochs);
        // Otherwise one term after another could fix today's rate for years.
        bool isTooEarly = booking.end > _thisHour() + (1 + maxEpochs) * 1 hours;
        if (rental.ending != Closure.None || isTooEarly || epochs > type(uint16).max - rental.epochs) {
            revert NotExtendable(id);
        }
        uint64 total = _checkedTotal(rate, booking.gpuCount, epochs, maxTotal);

        _extensions[id].add(
            Extensions.Schedule(booking.rate, rental.extensions++), rental.length, rate, discount
        );
        rental.epochs += epochs;
        rental.length += uint32(epochs) * 1 hours;
        emit RentalExtended(id, epochs, total / epochs);
        MARKET.extend(id, until, total);
    }

    /// @inheritdoc IRentals
    function cancel(uint256 id) external returns (uint40, uint64, uint64) {
        Work memory work = _begin(_openBooking(id), MARKET.backingOf(id));
        if (msg.sender != work.booking.renter) revert NotParty(id, msg.sender);
        Progress memory rental = work.rental;
        bool isFailing = _missesInARow(id, rental) >= MAX_MISSES
            && work.booking.start + (uint256(rental.newest) + 1) * 1 hours >= _thisHour();
        uint256 notice = isFailing ? 0 : uint256(_extras[id].noticeHours) * 1 hours;
        uint256 cutOff =
            _cut(work, block.timestamp + notice, isFailing ? Closure.TooManyMisses : Closure.Cancelled);
        // An ending that `_begin` has just found must stand, and a revert would undo it.
        if (work.released == 0) revert EndsAnyway(id, uint40(work.booking.end));

        uint256 held;
        if (cutOff != 0 && rental.missed == 0) {
            Extensions.Term memory term = _extensions[id].termAt(work.schedule, rental.length);
            uint256 discount = term.from == 0 ? _extras[id].discount : term.discount;
            held = Math.min(cutOff, discount * (rental.length - term.from) * work.booking.gpuCount / 1 hours);
            _extras[id].heldDiscount = uint64(held);
            work.released -= held;
        }
        uint64 released = uint64(work.released);
        _commit(work);
        return (uint40(work.booking.end), released, uint64(held));
    }

    /// @inheritdoc IRentals
    function end(uint256 id) external {
        IMarket.Backing memory backing = MARKET.backingOf(id);
        Work memory work = _begin(_openBooking(id), backing);
        if (!MARKET.speaksFor(uint32(work.booking.offerId), msg.sender)) revert NotParty(id, msg.sender);
        uint256 lengthBefore = work.rental.length;
        if (_cut(work, block.timestamp, Closure.ProviderEnded) != 0) {
            uint256 from = work.rental.length;
            uint256 to = Math.min(lengthBefore, from + uint256(_extras[id].noticeHours) * 1 hours);
            uint256 penalty = _penaltyDown(_cost(work, to) - _cost(work, from));
            if (msg.sender != backing.provider) _spendAsAgent(backing, penalty);
            work.penalty += penalty;
        }
        _commit(work);
    }

    /// @inheritdoc IRentals
    function getRental(uint256 id) external view returns (Rental memory shown) {
        Progress memory rental = _rentals[id];
        if (rental.epochs == 0) return shown;
        IMarket.Standing memory booking = MARKET.standingOf(id);
        return Rental({
            epochs: rental.epochs,
            judged: rental.settled + rental.missed,
            settled: rental.settled,
            missesInARow: uint8(_missesInARow(id, rental)),
            closure: booking.rule == address(0) ? _closure(rental) : Closure.None,
            epochPrice: uint64(booking.rate * booking.gpuCount)
        });
    }

    /// @inheritdoc IRentals
    function getAccount(uint256 id) external view returns (Account memory) {
        Work memory work = _load(MARKET.standingOf(id), address(0));
        (Progress memory rental, Extras memory extras) = (work.rental, _extras[id]);
        uint64 total = uint64(_cost(work, uint256(rental.epochs) * 1 hours));
        return
            Account(
                total, rental.paid, extras.penalty, extras.heldDiscount, extras.noticeHours, rental.ending
            );
    }

    /// @inheritdoc IRentals
    function getEpochs(uint256 id, uint256 first, uint256 count)
        external
        view
        returns (Epoch[] memory shown)
    {
        Progress memory rental = _rentals[id];
        shown = new Epoch[](Math.min(count, Math.saturatingSub(rental.epochs, first)));
        for (uint256 i; i < shown.length; ++i) {
            shown[i] = first + i < _served(rental) ? _verdict(id, rental, first + i) : Epoch.Closed;
        }
    }

    /// @inheritdoc IRentals
    function recordOf(address provider) external view returns (TrackRecord memory) {
        return _records[provider];
    }

    /// @inheritdoc IRentals
    function terms() external view returns (Terms memory) {
        return Terms(SLA_MINUTES, MAX_MISSES);
    }

    /// @inheritdoc IRentals
    function penaltyBps() external view returns (uint16) {
        return PENALTY_BPS;
    }

    /// @inheritdoc IRentals
    function quote(bytes32 machineId, uint8 gpuCount, uint16 epochs)
        external
        view
        returns (Quote memory price)
    {
        price.start = uint40(_thisHour() + 1 hours);
        price.end = price.start + uint40(epochs) * 1 hours;
        uint32 offerId;
        (offerId, price.freeGpus, price.freeSlots) = MARKET.availability(machineId, price.end);
        (price.rate,,) = _rates(offerId, epochs);
        price.epochPrice = price.rate * gpuCount;
        price.total = price.epochPrice * epochs;
    }

    /// @inheritdoc IBillingRule
    function idOf(bytes32 ref) public view override(BillingRule, IBillingRule) returns (uint256) {
        return _ids[ref];
    }

    function _judge(
        IMarket.Standing memory booking,
        IMarket.Backing memory backing,
        uint256 firstHour,
        uint256[] calldata gpuMinutes
    ) internal override {
        Work memory work = _begin(booking, backing);
        Progress memory rental = work.rental;
        uint256 start = booking.start;
        uint256 from = Math.max(Math.max(firstHour, start), _oldestOpenHour());
        uint256 to = Math.min(firstHour + gpuMinutes.length * 1 hours, start + rental.length);
        // Each hour is from `start` and `firstHour` on.
        unchecked {
            uint256 next = start + uint256(rental.oldest) * 1 hours;
            if (rental.oldest == rental.newest && from <= next && next < to) {
                // As a rule the next hours are all whole and met. They are paid as one, and no verdict is stored.
                uint256[] calldata whole = gpuMinutes[(next - firstHour) / 1 hours:(to - firstHour) / 1 hours];
                from = next + Tallies.inARow(whole, SLA_MINUTES * booking.gpuCount) * 1 hours;
                work.paid += _cost(work, from - start) - _cost(work, next - start);
                rental.settled += uint16((from - next) / 1 hours);
                rental.oldest = rental.newest = uint16((from - start) / 1 hours);
            }
            for (uint256 hour = from; hour < to; hour += 1 hours) {
                uint256 number = (hour - start) / 1 hours;
                if (_verdict(booking.id, rental, number) != Epoch.Pending) continue;
                _decide(work, number, gpuMinutes[(hour - firstHour) / 1 hours]);
            }
        }
        _commit(work);
    }

    function _settle(IMarket.Standing memory booking) internal override {
        _commit(_begin(booking, MARKET.backingOf(booking.id)));
    }

    function _due(IMarket.Standing memory booking, IMarket.Backing memory backing)
        internal
        view
        override
        returns (Due memory due)
    {
        Work memory work = _load(booking, backing.provider);
        Progress memory rental = work.rental;
        uint256 until = booking.end;
        if (!rental.isExcused) {
            (uint256 forcedEnd,,) = _forcedEnd(backing, rental.revision);
            until = Math.min(until, forcedEnd);
        }
        uint256 oldest = booking.start + uint256(rental.oldest) * 1 hours;
        due.needsSettling = _cut(work, until, Closure.None) != 0 || oldest < _oldestOpenHour();
        due.firstHour = uint40(Math.max(oldest, _oldestOpenHour()));
        uint256 first = (due.firstHour - booking.start) / 1 hours;
        for (uint256 n; due.firstHour + n * 1 hours < Math.min(until, _thisHour()); ++n) {
            if (_verdict(booking.id, rental, first + n) == Epoch.Pending) due.unproved |= 1 << n;
        }
    }

    function _extensionCount(uint256 id) internal view override returns (uint256) {
        return _rentals[id].extensions;
    }

    /// @dev First takes in any ending that came from outside, so that no hour beyond it is ever judged.
    function _begin(IMarket.Standing memory booking, IMarket.Backing memory backing)
        private
        returns (Work memory work)
    {
        work = _load(booking, backing.provider);
        _cut(work, booking.end, Closure.CoverLost);
        if (work.rental.isExcused) return work;
        uint256 forcedEnd;
        (forcedEnd, work.rental.isExcused) = _applyForcedEnd(backing, work.rental.revision);
        _cut(work, forcedEnd, Closure.ListingChanged);
    }

    /// @dev A whole hour is paid whole or not at all. A part hour is paid as a lease is, and is missed only if the
    /// provider cut it short, which would otherwise turn any miss into pay.
    function _decide(Work memory work, uint256 number, uint256 gpuMinutes) private {
        Progress memory rental = work.rental;
        // Epochs are counted in 16 bits and money in 64, and an epoch is decided once.
        unchecked {
            uint256 from = number * 1 hours;
            uint256 time = Math.min(1 hours, rental.length - from);
            uint256 price = _cost(work, from + time) - _cost(work, from);
            uint256 paid;
            Epoch verdict = Epoch.Settled;
            bool isShort = gpuMinutes / work.booking.gpuCount + 60 < LeaseTime.instants(0, time) + SLA_MINUTES;
            if (time < 1 hours && !(isShort && rental.ending == Closure.ProviderEnded)) {
                paid = price * LeaseTime.confirmed(0, time, gpuMinutes, work.booking.gpuCount) / time;
                if (paid == 0) verdict = Epoch.Closed;
            } else if (!isShort) {
                paid = price;
            } else {
                verdict = Epoch.Missed;
                ++rental.missed;
                if (!rental.isExcused) work.penalty += _penaltyDown(price);
            }
            if (verdict == Epoch.Settled) ++rental.settled;
            work.paid += paid;
            work.released += price - paid;
            if (number == rental.oldest) ++rental.oldest;
            if (number >= rental.newest) rental.newest = uint16(number + 1);
            _verdicts[work.booking.id].set(number, verdict);
        }
    }

    function _commit(Work memory work) private {
        (uint256 id, Progress memory rental) = (work.booking.id, work.rental);
        _timeOut(work);
        Progress storage before = _rentals[id];
        (uint16 settled, uint16 missed, uint32 length) = (before.settled, before.missed, before.length);
        // The counts only grow, by 16 bits at a time.
        unchecked {
            (settled, missed) = (rental.settled - settled, rental.missed - missed);
            if (settled != 0 || missed != 0) {
                TrackRecord storage record = _records[work.provider];
                (record.settled, record.missed) = (record.settled + settled, record.missed + missed);
                emit EpochsJudged(id, settled, missed);
            }
        }
        if (rental.length != length) emit RentalCutShort(id, rental.ending, uint40(work.booking.end));

        bool closes = rental.oldest >= _served(rental);
        if (closes) {
            if (rental.ending == Closure.Cancelled && rental.missed == 0) {
                work.paid += _extras[id].heldDiscount;
            }
            _extras[id].heldDiscount = 0;
            emit RentalClosed(id, _closure(rental), rental.epochs - rental.settled - rental.missed);
        }
        rental.paid += uint64(work.paid);
        _rentals[id] = rental;
        uint256 kept = closes ? 0 : work.booking.locked - work.paid - work.released;
        uint256 penalty =
            MARKET.update(id, IMarket.Update(work.booking.end, work.paid, 0, kept, work.penalty, closes));
        if (penalty != 0) _extras[id].penalty += uint64(penalty);
    }

    function _timeOut(Work memory work) private {
        Progress memory rental = work.rental;
        uint256 overdue = Math.saturatingSub(_oldestOpenHour(), work.booking.start) / 1 hours;
        uint256 until = Math.min(_served(rental), rental.oldest + MOST_TIMED_OUT);
        while (rental.oldest < until) {
            if (_verdict(work.booking.id, rental, rental.oldest) != Epoch.Pending) ++rental.oldest;
            else if (rental.oldest < overdue) _decide(work, rental.oldest, 0);
            else break;
        }
    }

    /// @dev The limit lets an agent end every rental that the bond can cover, but not book and end in a loop.
    function _spendAsAgent(IMarket.Backing memory backing, uint256 penalty) private {
        Spending storage spent = _spentByAgent[backing.site][backing.provider];
        if (block.timestamp >= spent.since + 1 days) {
            (spent.since, spent.amount) = (uint40(block.timestamp), 0);
        }
        uint256 limit = _penaltyDown(MARKET.bondOf(backing.site, backing.provider).amount + spent.amount);
        spent.amount += uint128(penalty);
        if (spent.amount > limit) revert AgentLimitReached(backing.site, spent.since + 1 days);
    }

    /// @dev Brings the end forward to `time`, if that is sooner, and releases the price of what is cut off.
    function _cut(Work memory work, uint256 time, Closure ending) private view returns (uint256 cutOff) {
        Progress memory rental = work.rental;
        uint256 length = Math.saturatingSub(time, work.booking.start);
        if (length >= rental.length) return 0;
        cutOff = _cost(work, rental.length) - _cost(work, length);
        work.released += cutOff;
        work.booking.end = time;
        (rental.length, rental.ending) = (uint32(length), ending);
    }

    function _load(IMarket.Standing memory booking, address provider) private view returns (Work memory) {
        Progress memory rental = _rentals[booking.id];
        Extensions.Schedule memory schedule = Extensions.Schedule(booking.rate, rental.extensions);
        return Work(booking, provider, rental, schedule, 0, 0, 0);
    }

    /// @dev The price of the rental's first `time` seconds, rounded down.
    function _cost(Work memory work, uint256 time) private view returns (uint256) {
        // Worth has 64 bits, and there are at most 64 GPUs.
        unchecked {
            return _extensions[work.booking.id].worth(work.schedule, time) * work.booking.gpuCount / 1 hours;
        }
    }

    function _verdict(uint256 id, Progress memory rental, uint256 number)
        private
        view
        returns (Epoch verdict)
    {
        if (number >= rental.newest) return Epoch.Pending;
        verdict = _verdicts[id].get(number);
        if (verdict == Epoch.Pending && number < rental.oldest) verdict = Epoch.Settled;
    }

    function _missesInARow(uint256 id, Progress memory rental) private view returns (uint256 run) {
        uint256 most = Math.min(rental.newest, type(uint8).max);
        while (run < most && _verdicts[id].get(rental.newest - 1 - run) == Epoch.Missed) ++run;
    }

    function _rates(uint256 offerId, uint16 epochs)
        private
        view
        returns (uint64 rate, uint64 discount, uint16 maxEpochs)
    {
        IMarket.Offer memory offer = MARKET.getOffer(uint32(offerId));
        maxEpochs = offer.policy.maxEpochs;
        if (epochs == 0 || epochs > maxEpochs) revert InvalidTerm(epochs, maxEpochs);
        rate = Pricing.discountedDown(offer.policy, offer.price.rate, epochs);
        discount = offer.price.rate - rate;
    }

    function _penaltyDown(uint256 price) private view returns (uint256) {
        return price * PENALTY_BPS / BPS;
    }

    function _checkedTotal(uint256 rate, uint256 gpuCount, uint256 epochs, uint64 maxTotal)
        private
        pure
        returns (uint64)
    {
        uint256 total = rate * gpuCount * epochs;
        if (total > maxTotal) revert PriceAboveMaximum(total, maxTotal);
        return uint64(total);
    }

    /// @dev How many epochs the rental has a part in.
    function _served(Progress memory rental) private pure returns (uint256) {
        return Math.ceilDiv(rental.length, 1 hours);
    }

    function _closure(Progress memory rental) private pure returns (Closure) {
        return rental.ending == Closure.None ? Closure.TermOver : rental.ending;
    }
}
