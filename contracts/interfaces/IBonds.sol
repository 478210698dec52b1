// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {IVault} from "./IVault.sol";

/// @title The providers' bonds
/// @notice A site's operator becomes its provider by bonding. Every dollar that is locked in the provider's
/// bookings reserves a dollar of its bond. The bond pays renters their penalties, and a proved fault in a post
/// slashes it. Each provider that a site has had has a bond of its own.
/// @dev A bond is at risk only from the keys that its provider has vouched for: see `IAdmissions`.
interface IBonds is IVault {
    /// @param provider The operator who put it up. It stays theirs if the site gets another operator.
    /// @param since When they first bonded, or zero. Earlier posts cannot slash it.
    /// @param leavesAt When `leaving` has cooled down.
    /// @param agent A key that signs quotes, reports readiness and ends bookings for the provider, or zero.
    /// @param newestBooking The newest booking that it covers, or zero.
    /// @param amount What can cover bookings.
    /// @param reserved What does. It is above `amount` only between a slash and the shedding that follows.
    /// @param leaving What is cooling down. It covers nothing, and can still be slashed.
    /// @param until When it was evicted, or zero. Its bookings ended then, and later posts cannot slash it.
    struct Bond {
        address provider;
        uint40 since;
        uint40 leavesAt;
        address agent;
        uint64 newestBooking;
        uint128 amount;
        uint128 reserved;
        uint128 leaving;
        uint40 until;
    }

    /// @notice `provider` added `amount` to the site's bond.
    event Bonded(bytes32 indexed site, address indexed provider, uint256 amount);
    /// @notice `amount` more is leaving. All that is leaving can be collected from `leavesAt`.
    event Unbonding(bytes32 indexed site, address indexed provider, uint256 amount, uint40 leavesAt);
    /// @notice `amount` went back to the provider's free balance.
    event Unbonded(bytes32 indexed site, address indexed provider, uint256 amount);
    /// @notice `provider` no longer operates the site, and does not answer for its later posts.
    event Evicted(bytes32 indexed site, address indexed provider);
    /// @notice The provider named an agent, or with zero dismissed it.
    event AgentSet(bytes32 indexed site, address indexed agent);
    /// @notice The bond lost `amount`: `reward` to the challenger, and the rest to the treasury.
    event Slashed(bytes32 indexed site, address indexed challenger, uint256 amount, uint256 reward);

    /// @notice A figure given at deployment is out of its range.
    error InvalidTerms();
    /// @notice The caller is not the site's operator.
    error NotOperator(bytes32 site, address caller);
    /// @notice The caller is not the site's provider.
    error NotProvider(bytes32 site, address caller);
    /// @notice The site is invoiced through the Settlement, so it cannot be on the market.
    error SiteInvoiced(bytes32 site);
    /// @notice An evicted provider cannot return while its bond covers a booking, such as this one.
    error FormerBookingsRemain(bytes32 site, uint256 id);
    /// @notice The account has no bond at the site, or is still its operator.
    error NoFormerBond(bytes32 site);
    /// @notice The part of the bond that no booking reserves is too small.
    error BondTooLow(bytes32 site, uint256 freeUsdc, uint256 neededUsdc);
    /// @notice What is leaving has not cooled down.
    error CoolingDown(bytes32 site, uint40 leavesAt);
    /// @notice No bond answers for the key that posted the hour, or it is empty.
    error NothingToSlash(bytes32 site);

    /// @notice Locks `amount` of the caller's free balance in its bond. The site's operator only.
    /// @dev It evicts any former provider. One that returns to its evicted bond answers again for every post of
    /// the keys that it vouches for.
    /// A provider's first bond at a site also calls `IAdmissions.vouch` with the last two. A later one ignores them.
    function addBond(bytes32 site, uint128 amount, address custodianKey, uint64 revision) external;

    /// @notice Starts the cool-down of a part of the caller's bond that no booking reserves.
    /// @dev It starts anew for whatever was already leaving.
    function unbond(bytes32 site, uint128 amount) external;

    /// @notice Ends a former operator's bookings, and its answering for new posts. Unless something is leaving
    /// already, it also unbonds all that its bookings do not reserve. Anyone may.
    function evictBond(bytes32 site, address provider) external;

    /// @notice Moves what has cooled down to the provider's free balance. Anyone may.
    function collectBond(bytes32 site, address provider) external;

    /// @notice Names the provider's agent, or with zero dismisses it. The provider only.
    function setAgent(bytes32 site, address agent) external;

    /// @notice The bond of the site's latest provider. Every field is zero if it never had one.
    function getBond(bytes32 site) external view returns (Bond memory);

    /// @notice One provider's bond. Every field but `provider` is zero if there is none.
    function bondOf(bytes32 site, address provider) external view returns (Bond memory);
}
