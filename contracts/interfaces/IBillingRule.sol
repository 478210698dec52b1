// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {IMarketPart} from "./IMarketPart.sol";

/// @title How the Leases and the Rentals take evidence
/// @notice Only a tally releases a renter's money, and only the meter key that the machine had when it was booked
/// can sign one. A booking ends when another key starts, the machine retires or its provider is evicted.
/// @dev A booking's ref is `keccak256(abi.encode(chainId, rule, id))`. Its GPUs, times, rate and locked money
/// are in `IMarket.getBooking`. That shows such an ending from the next `claim` or `settle`, which dates it back.
/// A call that finds the site's operator replaced first does what `IBonds.evictBond` does.
interface IBillingRule is IMarketPart {
    /// @notice A meter's count for one booking. It is signed in the Ledger's EIP-712 domain, as
    /// `Tally(bytes32 machineId,bytes32 holder,uint64 firstHour,uint16[] gpuMinutes)`.
    /// @param id The booking, which gives the machine and, as the holder, its ref.
    /// @param firstHour The start of the first hour.
    /// @param gpuMinutes For that hour and each that follows it, up to 168 in all.
    /// @param signature As r, s, v, with a low `s`.
    struct Tally {
        uint256 id;
        uint64 firstHour;
        uint16[] gpuMinutes;
        bytes signature;
    }

    /// @notice What a keeper can do for a booking.
    /// @param firstHour The hour of bit 0.
    /// @param unproved Bit n is set if the nth hour from there has ended, and a tally of it would be taken.
    /// @param needsSettling Whether `settle` would end, time out, release, vacate or close anything.
    struct Due {
        uint40 firstHour;
        uint256 unproved;
        bool needsSettling;
    }

    /// @notice A figure given at deployment is out of its range.
    error InvalidTerms();
    /// @notice There is no such booking, or it is closed or of the other rule.
    error NotOpen(uint256 id);
    /// @notice The caller is not the side that may do this.
    error NotParty(uint256 id, address caller);
    /// @notice The tally does not cover from 1 to 168 whole hours that have all ended.
    error InvalidTally(uint256 id);
    /// @notice The booking's meter did not sign this tally for it.
    error TallyNotSigned(uint256 id, address meter);
    /// @notice The booking is not running, has been cancelled, or is as long as it can be.
    error NotExtendable(uint256 id);
    /// @notice The Registry could not be read with the gas that was left.
    error GasTooLow();

    /// @notice Judges the hours of each tally, and then does what `settle` does. Anyone may.
    /// @dev Hours can come in any order. One that is outside the booking, is judged already or ended seven days
    /// ago is passed over, and so is a booking that is not open. A bad tally reverts the whole call.
    function claim(Tally[] calldata tallies) external;

    /// @notice Times out the hours whose evidence is overdue, releases what can no longer be owed, frees the GPUs
    /// if the booking has ended, and closes it if nothing is left to decide. Anyone may.
    function settle(uint256 id) external;

    /// @notice Settles each of these bookings that is open.
    function settleMany(uint256[] calldata ids) external;

    /// @notice What can be done for each booking. Every field is zero if it is not an open one of this rule.
    function dueOf(uint256[] calldata ids) external view returns (Due[] memory);

    /// @notice This rule's booking that `ref` names, or zero.
    function idOf(bytes32 ref) external view returns (uint256);

    /// @notice For each ref, the rate of this rule's booking at `time`, or zero where it names none.
    /// @dev It differs from `IMarket.ratesOf` only in an extension.
    function ratesAt(bytes32[] calldata refs, uint256 time) external view returns (uint64[] memory);

    /// @notice The digest that the booking's meter signs. The tally's signature is ignored.
    function tallyHash(Tally calldata tally) external view returns (bytes32);
}
