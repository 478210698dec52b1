// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

/// @title What the Admissions, the Leases, the Rentals and the Challenges have in common
interface IMarketPart {
    /// @notice The market that it belongs to.
    function market() external view returns (address);

    /// @notice The Ledger of its sites.
    function ledger() external view returns (address);
}
