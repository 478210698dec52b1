// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {IBillingRule} from "./IBillingRule.sol";

/// @title Rentals: GPUs for a term, paid hour by hour
/// @notice An epoch is a Ledger hour. Each gets one verdict, in order, and only one that met the SLA is paid.
/// @dev Neither side can cancel a rental, and the treasury takes no fee of it. Misses in a row close it even if
/// later epochs have evidence: hours are posted in order, so the earlier records were there to be proved first.
interface IRentals is IBillingRule {
    /// @notice What was fixed at deployment.
    /// @param slaMinutes An epoch meets the SLA if its line has this many minutes per GPU, all GPUs pooled.
    /// @param maxMisses This many misses in a row close a rental.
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

    /// @notice The last three are verdicts. `Met` and `Short` are evidence that waits for an earlier epoch.
    enum Epoch {
        Pending,
        Met,
        Short,
        // Its slice went to the provider.
        Settled,
        // It was short of the SLA, had no evidence in time, or was void by its turn. The renter keeps its slice.
        Missed,
        // The rental was closed before it.
        Closed
    }

    enum Closure {
        None,
        TermOver,
        CoverLost,
        TooManyMisses
    }

    /// @param epochs The term.
    /// @param judged How many epochs, from the first, are settled or missed.
    /// @param settled How many of those were paid.
    /// @param missesInARow Up to the last that was judged.
    /// @param closure Why it was closed, if it is.
    /// @param epochPrice One slice.
    struct Rental {
        uint16 epochs;
        uint16 judged;
        uint16 settled;
        uint8 missesInARow;
        Closure closure;
        uint64 epochPrice;
    }

    /// @notice A term was booked.
    event RentalBooked(uint256 indexed id, uint40 start, uint256 epochs, uint256 epochPrice);
    /// @notice A record shows this much GPU time for the rental in that hour.
    event EpochProved(uint256 indexed id, uint64 hourStart, uint256 gpuSeconds);
    /// @notice The epoch was settled or missed.
    event EpochJudged(uint256 indexed id, uint64 hourStart, Epoch verdict);
    /// @notice Every epoch that was not judged is closed, and its slice is back with the renter.
    event RentalClosed(uint256 indexed id, Closure closure, uint256 epochsLeft);

    /// @notice The term is zero, or longer than the provider allows.
    error InvalidTerm(uint256 epochs, uint256 limit);
    /// @notice The total is above the caller's maximum.
    error PriceAboveMaximum(uint256 totalUsdc, uint256 maximumUsdc);
    /// @notice The term would start later than the caller allows.
    error StartTooLate(uint40 start, uint40 latestStart);

    /// @notice Takes the GPUs and locks the whole term's price from the caller's free balance. It pays nothing.
    /// @param machineId The machine.
    /// @param gpus Its GPUs, as a mask.
    /// @param epochs The term, in hours from the next whole one.
    /// @param maxTotal The most that the caller will lock.
    /// @param latestStart The caller will not have it start later, as a delayed transaction would.
    function book(bytes32 machineId, uint64 gpus, uint16 epochs, uint64 maxTotal, uint40 latestStart)
        external
        returns (uint256 id);

    /// @notice What `gpuCount` GPUs of a machine would cost for a term, if booked now.
    function quote(bytes32 machineId, uint8 gpuCount, uint16 epochs) external view returns (Quote memory);

    /// @notice A rental. Every field is zero if there is none.
    function getRental(uint256 id) external view returns (Rental memory);

    /// @notice Where up to `count` of a rental's epochs stand, from number `first`, which counts from zero.
    function getEpochs(uint256 id, uint256 first, uint256 count) external view returns (Epoch[] memory);

    /// @notice What was fixed at deployment.
    function terms() external view returns (Terms memory);
}
