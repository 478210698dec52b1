// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {IBillingRule} from "./IBillingRule.sol";

/// @title Leases: GPUs by the second
/// @notice A lease escrows its greatest cost, and is charged only for the seconds that its meter confirms.
/// @dev Of its part of an hour, a tally confirms every second, less 60 for each top of a minute in that part
/// that it lacks. The GPU-minutes are pooled, and shared evenly among the lease's GPUs. With none it confirms
/// nothing, so a part that holds no top of a minute is free. A part that has two rates pays their mean by time.
/// The charge and the fee are rounded down on the lease's running total.
interface ILeases is IBillingRule {
    /// @notice What was fixed at deployment. Times are in seconds.
    /// @param maxEscrow The most that one quote can lock.
    /// @param maxDuration The longest that one quote can run. With its extensions, a lease runs a day at most.
    /// @param quoteLife How long a quote lasts.
    /// @param readyTimeout How long the provider has to report readiness.
    /// @param feeBps The treasury's part of a charge.
    struct Terms {
        uint48 maxEscrow;
        uint24 maxDuration;
        uint24 quoteLife;
        uint24 readyTimeout;
        uint16 feeBps;
    }

    /// @notice What the provider or its agent signs, in the EIP-712 domain "Sledger Leases", version "1".
    /// @param renter Who may open it.
    /// @param machineId The machine.
    /// @param gpus Its GPUs, as a mask. They are not reserved.
    /// @param image The keccak256 of the image's name. It is signed as that `string`, which stays off the chain.
    /// @param rate For one GPU and one hour. The offer's floor and ceiling do not bind it.
    /// @param duration The most seconds that it runs, from readiness.
    /// @param maxCost The escrow is no more than this.
    /// @param issuedAt When it starts to be good.
    /// @param salt Tells two quotes apart that are otherwise alike.
    struct Quote {
        address renter;
        bytes32 machineId;
        uint64 gpus;
        bytes32 image;
        uint64 rate;
        uint32 duration;
        uint64 maxCost;
        uint40 issuedAt;
        bytes32 salt;
    }

    enum State {
        None,
        // Funded, and not yet ready.
        Waiting,
        // Ready. It may have ended, and wait for evidence.
        Started,
        Settled,
        // Timed out by anyone, since it was never ready in time or was shed before it was.
        Expired,
        // Ended by either side, and never ready.
        Cancelled
    }

    /// @param state Where it stands.
    /// @param duration As quoted, with its extensions.
    /// @param confirmedSeconds So far.
    /// @param hoursProved Bit n is set if the nth hour that it touches has its evidence.
    /// @param escrow What was locked at first, and for its extensions.
    /// @param charged So far, with the fee.
    /// @param fee The treasury's part of that.
    struct Lease {
        State state;
        uint24 duration;
        uint24 confirmedSeconds;
        uint32 hoursProved;
        uint48 escrow;
        uint48 charged;
        uint48 fee;
    }

    /// @notice The quote with this digest was funded.
    event LeaseOpened(uint256 indexed id, bytes32 indexed quote, uint256 escrow, uint40 readyBy);
    /// @notice The quote with this digest extended the lease, and locked `escrow` more.
    event LeaseExtended(uint256 indexed id, bytes32 indexed quote, uint256 escrow, uint40 end);
    /// @notice A tally confirmed this many seconds of the hour.
    event HourConfirmed(uint256 indexed id, uint64 hourStart, uint256 confirmedSeconds);
    /// @notice The lease is finished. This is its public receipt, and `charged` includes `fee`.
    event Receipt(
        uint256 indexed id,
        State state,
        string model,
        uint256 gpuCount,
        uint256 confirmedSeconds,
        uint256 charged,
        uint256 fee
    );

    /// @notice The quote is for another renter.
    error NotQuotedRenter(address renter, address caller);
    /// @notice The quote has run out, or is dated ahead.
    error QuoteNotCurrent(uint40 issuedAt, uint40 expiresAt);
    /// @notice The quote has opened or extended a lease already.
    error QuoteUsed(uint256 id);
    /// @notice Neither the machine's provider nor its agent signed this quote.
    error QuoteNotSigned();
    /// @notice The duration is zero, or above the limit.
    error InvalidDuration(uint256 duration, uint256 limit);
    /// @notice The escrow is zero, or above the quote's maximum or the limit.
    error InvalidEscrow(uint256 escrowUsdc, uint256 limitUsdc);
    /// @notice The rate is above 10^10.
    error InvalidRate(uint256 rateUsdc);
    /// @notice The quote is not for the lease's machine and GPUs.
    error QuoteForOtherGpus(uint256 id);
    /// @notice The lease has been reported ready.
    error AlreadyReady(uint256 id);
    /// @notice The time for readiness has passed.
    error ReadyTooLate(uint256 id, uint40 readyBy);
    /// @notice The provider still has time to report readiness.
    error NotExpired(uint256 id, uint40 readyBy);

    /// @notice Takes the GPUs, and escrows rate times GPUs times duration from the caller's free balance.
    /// @param quote A current quote for the caller.
    /// @param signature As r, s, v, with a low `s`.
    function open(Quote calldata quote, bytes calldata signature) external returns (uint256 id);

    /// @notice Says that the GPUs, the price and the access path have been checked, and starts the billing.
    /// The provider or its agent only.
    /// @dev It does not look for an ending that governance caused. Such a lease starts, but is never charged.
    function reportReady(uint256 id) external;

    /// @notice Adds a quote's duration to a running lease, at the quote's rate. Its renter only.
    /// @dev The quote is checked as `open` checks it, and must be for the lease's machine and GPUs. The escrow
    /// is rounded down on the running total, so this can lock one base unit more than the quote's `maxCost`.
    function extend(uint256 id, Quote calldata quote, bytes calldata signature) external;

    /// @notice Refunds a lease that was not ready in time, and frees its GPUs. Anyone may.
    function expire(uint256 id) external;

    /// @notice Stops the billing, frees the GPUs and releases what can no longer be owed. Either side may.
    function end(uint256 id) external;

    /// @notice A lease. Every field is zero if there is none.
    function getLease(uint256 id) external view returns (Lease memory);

    /// @notice The digest that the provider signs.
    function quoteHash(Quote calldata quote) external view returns (bytes32);

    /// @notice The lease that the quote with this digest opened or extended, or zero.
    function leaseOf(bytes32 quote) external view returns (uint256);

    /// @notice What was fixed at deployment.
    function terms() external view returns (Terms memory);
}
