// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {IMarketPart} from "./IMarketPart.sol";
import {Claim, LeaseLine, Verdict} from "./Types.sol";

/// @title How the Leases and the Rentals take evidence
/// @dev A booking's ref is `keccak256(abi.encode(chainId, rule, id))`. Its GPUs, times, rate and locked money
/// are in `IMarket.getBooking`.
interface IBillingRule is IMarketPart {
    /// @notice A figure given at deployment is out of its range.
    error InvalidTerms();
    /// @notice There is no such booking, or it is closed or of the other rule.
    error NotOpen(uint256 id);
    /// @notice The Ledger does not verify the record.
    error RecordInvalid(Verdict verdict);
    /// @notice The record is not of the booked machine.
    error WrongMachine(bytes32 booked);
    /// @notice The lines are not those that the record commits to.
    error WrongLines();
    /// @notice The one line is of no booking, so it may stand for several and hide this booking's.
    error AmbiguousLine();
    /// @notice The booking has no part in that hour.
    error HourNotBooked(uint256 id, uint64 hourStart);
    /// @notice The booking already has its evidence for that hour.
    error AlreadyProved(uint256 id, uint64 hourStart);
    /// @notice Evidence is taken for 24 hours from its hour's end.
    error EvidenceTooLate(uint64 hourStart, uint64 deadline);

    /// @notice Takes the evidence for one hour of a booking, once, and pays what follows. Anyone may.
    /// @dev Hours can come in any order. Bad evidence reverts, and so changes nothing.
    /// @param id The booking.
    /// @param claim The booked machine's record of that hour. A supplement does not verify.
    /// @param lines All of the record's lease lines.
    function prove(uint256 id, Claim calldata claim, LeaseLine[] calldata lines) external;

    /// @notice Times out the hours whose evidence is overdue, releases what can no longer be owed, and closes
    /// the booking if nothing is left to decide. Anyone may.
    function settle(uint256 id) external;
}
