// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

import {IBillingRule} from "../interfaces/IBillingRule.sol";
import {ILedger} from "../interfaces/ILedger.sol";
import {IMarket} from "../interfaces/IMarket.sol";
import {IRentals} from "../interfaces/IRentals.sol";
import {Claim, LeaseLine} from "../interfaces/Types.sol";
import {Gpus} from "../libraries/Gpus.sol";
import {Pricing} from "../libraries/Pricing.sol";
import {BillingRule} from "./BillingRule.sol";
import {MarketPart} from "./MarketPart.sol";

/// @title Sledger's rentals
/// @notice See `IRentals`. It has no owner, holds no money, and cannot be upgraded.
contract Rentals is IRentals, BillingRule {
    using Gpus for uint64;

    // For one call. It is more than can wait behind one epoch that has no evidence.
    uint256 private constant MOST_JUDGED = 32;

    uint8 private immutable SLA_MINUTES;
    uint8 private immutable MAX_MISSES;

    mapping(uint256 id => Rental) private _rentals;
    mapping(uint256 id => Epoch[2 ** 16]) private _epochs;

    constructor(IMarket market_, ILedger ledger_, Terms memory terms_) MarketPart(market_, ledger_) {
        if (terms_.slaMinutes == 0 || terms_.slaMinutes > 60 || terms_.maxMisses == 0) revert InvalidTerms();
        SLA_MINUTES = terms_.slaMinutes;
        MAX_MISSES = terms_.maxMisses;
    }

    /// @inheritdoc IRentals
    function book(bytes32 machineId, uint64 gpus, uint16 epochs, uint64 maxTotal, uint40 latestStart)
        external
        returns (uint256 id)
    {
        Quote memory price = quote(machineId, gpus.count(), epochs);
        if (price.total > maxTotal) revert PriceAboveMaximum(price.total, maxTotal);
        if (price.start > latestStart) revert StartTooLate(price.start, latestStart);
        id = MARKET.open(
            IMarket.Request(msg.sender, machineId, gpus, price.rate, price.total, price.start, price.end)
        );
        _rentals[id] = Rental(epochs, 0, 0, 0, Closure.None, price.epochPrice);
        emit RentalBooked(id, price.start, epochs, price.epochPrice);
    }

    /// @inheritdoc IBillingRule
    function prove(uint256 id, Claim calldata claim, LeaseLine[] calldata lines) external {
        IMarket.Booking memory booking = _openBooking(id);
        uint256 gpuSeconds = _provedGpuSeconds(id, booking.machineId, claim, lines);
        uint64 hourStart = claim.record.hourStart;
        if (hourStart < booking.start || hourStart + 1 hours > booking.end) {
            revert HourNotBooked(id, hourStart);
        }
        uint256 number = (hourStart - booking.start) / 1 hours;
        if (_epochs[id][number] != Epoch.Pending) revert AlreadyProved(id, hourStart);

        bool met = gpuSeconds >= uint256(SLA_MINUTES) * 60 * booking.gpus.count();
        _epochs[id][number] = met ? Epoch.Met : Epoch.Short;
        emit EpochProved(id, hourStart, gpuSeconds);
        _settle(id, booking);
    }

    /// @inheritdoc IBillingRule
    function settle(uint256 id) external {
        _settle(id, _openBooking(id));
    }

    /// @inheritdoc IRentals
    function getRental(uint256 id) external view returns (Rental memory) {
        return _rentals[id];
    }

    /// @inheritdoc IRentals
    function getEpochs(uint256 id, uint256 first, uint256 count)
        external
        view
        returns (Epoch[] memory shown)
    {
        Rental memory rental = _rentals[id];
        shown = new Epoch[](Math.min(count, Math.saturatingSub(rental.epochs, first)));
        for (uint256 i; i < shown.length; ++i) {
            bool closed = rental.closure != Closure.None && first + i >= rental.judged;
            shown[i] = closed ? Epoch.Closed : _epochs[id][first + i];
        }
    }

    /// @inheritdoc IRentals
    function terms() external view returns (Terms memory) {
        return Terms(SLA_MINUTES, MAX_MISSES);
    }

    /// @inheritdoc IRentals
    function quote(bytes32 machineId, uint8 gpuCount, uint16 epochs)
        public
        view
        returns (Quote memory price)
    {
        price.start = uint40(block.timestamp - block.timestamp % 1 hours + 1 hours);
        price.end = price.start + uint40(epochs) * 1 hours;
        uint32 offerId;
        (offerId, price.freeGpus, price.freeSlots) = MARKET.availability(machineId, price.end);
        IMarket.Offer memory offer = MARKET.getOffer(offerId);
        if (epochs == 0 || epochs > offer.policy.maxEpochs) {
            revert InvalidTerm(epochs, offer.policy.maxEpochs);
        }
        price.rate = Pricing.discountedDown(offer.policy, offer.price.rate, epochs);
        price.epochPrice = price.rate * gpuCount;
        price.total = price.epochPrice * epochs;
    }

    /// @dev Verdicts are given in order, so that who sends which evidence first changes none of them.
    function _settle(uint256 id, IMarket.Booking memory booking) private {
        Rental memory rental = _rentals[id];
        (uint64 paid, uint64 released) = (0, 0);
        for (uint256 i; i < MOST_JUDGED && _closure(rental, booking) == Closure.None; ++i) {
            uint64 hourStart = booking.start + uint64(rental.judged) * 1 hours;
            Epoch evidence = _epochs[id][rental.judged];
            if (evidence == Epoch.Pending && !_isOverdue(hourStart)) break;

            bool settled = evidence == Epoch.Met && !LEDGER.getHour(booking.site, hourStart).voided;
            if (settled) {
                paid += rental.epochPrice;
                ++rental.settled;
                rental.missesInARow = 0;
            } else {
                released += rental.epochPrice;
                ++rental.missesInARow;
            }
            Epoch verdict = settled ? Epoch.Settled : Epoch.Missed;
            _epochs[id][rental.judged++] = verdict;
            emit EpochJudged(id, hourStart, verdict);
        }

        rental.closure = _closure(rental, booking);
        _rentals[id] = rental;
        if (rental.closure != Closure.None) {
            emit RentalClosed(id, rental.closure, rental.epochs - rental.judged);
        }
        MARKET.unlock(id, paid, 0, released);
        if (rental.closure != Closure.None) MARKET.close(id);
    }

    function _closure(Rental memory rental, IMarket.Booking memory booking) private view returns (Closure) {
        if (rental.judged == rental.epochs) return Closure.TermOver;
        if (rental.missesInARow == MAX_MISSES) return Closure.TooManyMisses;
        // Only shedding ends a rental early. The epochs that it served whole are still judged.
        bool cutShort = booking.start + (uint256(rental.judged) + 1) * 1 hours > booking.end;
        return cutShort ? Closure.CoverLost : Closure.None;
    }
}
