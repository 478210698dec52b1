// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {IBillingRule} from "./IBillingRule.sol";

/// @title Rentals: GPUs for a term, paid hour by hour
/// @notice An epoch is an hour of a rental. Each gets one verdict, in any order. One that meets the SLA is paid.
/// One that does not is refunded, and the bond pays the renter a penalty. Either side can end a rental early.
/// @dev The treasury takes no fee. A last part hour is paid as a lease's is. It is missed only if the provider
/// ended the rental, and it lacks more minutes than a whole hour may. Once the provider is evicted, a missed hour
/// costs no penalty, since it is not known when the provider lost the site.
interface IRentals is IBillingRule {
    /// @notice What was fixed at deployment.
    /// @param slaMinutes An epoch meets the SLA if its tally has this many minutes per GPU, all GPUs pooled.
    /// @param maxMisses After this many misses in a row, the renter can cancel without notice.
    struct Terms {
        uint8 slaMinutes;
        uint8 maxMisses;
    }

    /// @param start The first epoch: the next whole hour.
    /// @param end The end of the last.
    /// @param rate For one GPU and one hour, after any discount.
    /// @param epochPrice One slice.
    /// @param total What booking locks.
    /// @param freeGpus Which of the machine's GPUs are free, as a mask.
    /// @param freeSlots How many of those can be booked.
    struct Quote {
        uint40 start;
        uint40 end;
        uint64 rate;
        uint64 epochPrice;
        uint64 total;
        uint64 freeGpus;
        uint32 freeSlots;
    }

    /// @notice `Met` and `Short` are never given. They hold the places of the numbers that follow.
    enum Epoch {
        Pending,
        Met,
        Short,
        // Its price went to the provider, or a part of it for a part hour.
        Settled,
        // It was short of the SLA, or had no tally in time. The renter keeps its price.
        Missed,
        // The rental ended before it, or nothing of its part hour was proved.
        Closed
    }

    enum Closure {
        None,
        TermOver,
        // It was shed after a slash.
        CoverLost,
        // Its renter cancelled it without notice.
        TooManyMisses,
        Cancelled,
        ProviderEnded,
        // A new meter key started, the machine retired, or the provider was evicted.
        ListingChanged
    }

    /// @param epochs The term, with its extensions.
    /// @param judged How many epochs are settled or missed.
    /// @param settled How many of those were paid.
    /// @param missesInARow Up to the latest that was judged.
    /// @param closure Why it was closed, if it is.
    /// @param epochPrice The price of an hour in its first term.
    struct Rental {
        uint16 epochs;
        uint16 judged;
        uint16 settled;
        uint8 missesInARow;
        Closure closure;
        uint64 epochPrice;
    }

    /// @param total What was locked, for the first term and the extensions.
    /// @param paid What has gone to the provider.
    /// @param penalty What the bond has paid the renter.
    /// @param heldDiscount What a renter that has cancelled repays at the close, unless an hour is missed.
    /// @param noticeHours The offer's, when it was booked.
    /// @param ending Why it ends before its term does, or `None`.
    struct Account {
        uint64 total;
        uint64 paid;
        uint64 penalty;
        uint64 heldDiscount;
        uint8 noticeHours;
        Closure ending;
    }

    /// @notice A provider's epochs, at all its sites. It can rent to itself, so `settled` is cheap to raise.
    struct TrackRecord {
        uint64 settled;
        uint64 missed;
    }

    /// @notice A term was booked.
    event RentalBooked(uint256 indexed id, uint40 start, uint256 epochs, uint256 epochPrice);
    /// @notice A term was added.
    event RentalExtended(uint256 indexed id, uint256 epochs, uint256 epochPrice);
    /// @notice This many more epochs were settled, and this many missed.
    event EpochsJudged(uint256 indexed id, uint256 settled, uint256 missed);
    /// @notice The rental ends sooner than it did.
    event RentalCutShort(uint256 indexed id, Closure ending, uint40 end);
    /// @notice Every epoch that was not judged is closed, and its price is back with the renter.
    event RentalClosed(uint256 indexed id, Closure closure, uint256 epochsLeft);

    /// @notice The term is zero, or longer than the provider allows.
    error InvalidTerm(uint256 epochs, uint256 limit);
    /// @notice The total is above the caller's maximum.
    error PriceAboveMaximum(uint256 totalUsdc, uint256 maximumUsdc);
    /// @notice The term would start later than the caller allows.
    error StartTooLate(uint40 start, uint40 latestStart);
    /// @notice The offer states another notice than the caller expects.
    error NoticeChanged(uint256 offeredHours, uint256 expectedHours);
    /// @notice The rental ends no later than its notice would.
    error EndsAnyway(uint256 id, uint40 end);
    /// @notice The agent's endings have cost the bond all that they may until `resetsAt`.
    error AgentLimitReached(bytes32 site, uint40 resetsAt);

    /// @notice Takes the GPUs and locks the whole term's price from the caller's free balance. It pays nothing.
    /// @param machineId The machine.
    /// @param gpus Its GPUs, as a mask.
    /// @param epochs The term, in hours from the next whole one.
    /// @param maxTotal The most that the caller will lock.
    /// @param latestStart The caller will not have it start later, as a delayed transaction would.
    /// @param noticeHours The notice that the caller expects the offer to state.
    function book(
        bytes32 machineId,
        uint64 gpus,
        uint16 epochs,
        uint64 maxTotal,
        uint40 latestStart,
        uint8 noticeHours
    ) external returns (uint256 id);

    /// @notice Adds a term to a rental that has not ended or been cancelled. Its renter only.
    /// @dev It has today's rate, and the discount for its own length. The rental keeps its notice. No more than
    /// the offer's longest term may be left to run, and a rental can be extended 255 times.
    function extend(uint256 id, uint16 epochs, uint64 maxTotal) external;

    /// @notice Ends the rental once its notice has run. Its renter only.
    /// @dev The rest is released, less the discount on the used part of the term that is cut short. The provider
    /// gets that at the close, unless an hour was missed or something else ended the rental sooner. There is no
    /// notice if the latest `maxMisses` hours that are judged were missed, and one of the two that ended last is
    /// among them.
    /// @param id The rental.
    /// @return endsAt When it now ends.
    /// @return released What goes back to the renter for the time after that.
    /// @return heldDiscount The discount that stays locked.
    function cancel(uint256 id) external returns (uint40 endsAt, uint64 released, uint64 heldDiscount);

    /// @notice Ends the rental now, and pays the penalty for its notice period. The provider or its agent only.
    /// @dev An agent can spend at most the penalty on the whole bond in a day, counted from its first ending in
    /// that day. So it can spend nearly twice that as one such day gives way to the next.
    function end(uint256 id) external;

    /// @notice What `gpuCount` GPUs of a machine would cost for a term, if booked now.
    function quote(bytes32 machineId, uint8 gpuCount, uint16 epochs) external view returns (Quote memory);

    /// @notice A rental. Every field is zero if there is none.
    function getRental(uint256 id) external view returns (Rental memory);

    /// @notice A rental's money. Every field is zero if there is none.
    function getAccount(uint256 id) external view returns (Account memory);

    /// @notice How many of a provider's epochs were settled, and how many missed.
    function recordOf(address provider) external view returns (TrackRecord memory);

    /// @notice The penalty, as a share of the price of a missed hour or of a notice period.
    function penaltyBps() external view returns (uint16);

    /// @notice Where up to `count` of a rental's epochs stand, from number `first`, which counts from zero.
    function getEpochs(uint256 id, uint256 first, uint256 count) external view returns (Epoch[] memory);

    /// @notice What was fixed at deployment.
    function terms() external view returns (Terms memory);
}
