// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {IMarket} from "./IMarket.sol";
import {IMarketPart} from "./IMarketPart.sol";

/// @title Admissions: which keys a provider stands behind, and so which machines can be booked
/// @notice Governance lists every key. So that it cannot reach a bond by listing its own, a machine takes bookings
/// only while its provider vouches for its meter key and for the site's custodian key.
interface IAdmissions is IMarketPart {
    /// @notice `provider` vouched for this custodian key, and for the meter keys as listed at `revision`.
    event Vouched(bytes32 indexed site, address indexed provider, address custodianKey, uint64 revision);
    /// @notice `provider` does not answer for later posts of this key.
    event Disowned(bytes32 indexed site, address indexed provider, address custodianKey);

    /// @notice The caller is not the site's operator.
    error NotOperator(bytes32 site, address caller);
    /// @notice A machine or a meter key has changed since the revision that was to be vouched for.
    error ListingChanged(bytes32 site);
    /// @notice The provider does not vouch for this custodian key.
    error KeyNotVouched(bytes32 site, address key);
    /// @notice The provider does not vouch for the machine's meter key.
    error MeterNotVouched(bytes32 machineId);
    /// @notice The site has no custodian key that may post, or is over a day behind with its hours.
    error SiteNotPosting(bytes32 site);
    /// @notice The machine has not started, retires or gets a new meter key too soon, or is not `InService`.
    error NotInService(bytes32 machineId);

    /// @notice Accepts the site's keys. The site's operator only, or the Market for its first bond.
    /// @param site The site.
    /// @param provider Its operator.
    /// @param custodianKey The provider's bond answers for its posts from when it is first vouched for.
    /// @param revision The site's present one in the Registry, which stands for all the meter keys that it lists.
    /// After the next revision, only those count that had started by now.
    function vouch(bytes32 site, address provider, address custodianKey, uint64 revision) external;

    /// @notice Stops the caller's bond from answering for new posts of a custodian key, as after its theft.
    function disown(bytes32 site, address custodianKey) external;

    /// @notice The terms on which a machine can be booked up to `until`. Reverts with the reason if it cannot.
    function admit(bytes32 machineId, uint256 until) external view returns (IMarket.Admission memory);

    /// @notice The same, for a booking that is being made. It remembers how long the site cannot fall behind.
    function enter(bytes32 machineId, uint256 until) external returns (IMarket.Admission memory);

    /// @notice When a machine's meter key stops signing, because another starts or the machine retires.
    function signsUntil(bytes32 machineId, uint256 keyIndex) external view returns (uint256);

    /// @notice The operator that the Registry lists for a site.
    function operatorOf(bytes32 site) external view returns (address);

    /// @notice How many GPUs the Registry lists for a machine.
    function gpusOf(bytes32 machineId) external view returns (uint256);

    /// @notice The provider whose bond answers for a post, or zero. Of several, it is the latest.
    function answerFor(bytes32 site, address custodianKey, uint256 postedAt) external view returns (address);

    /// @notice Those who have vouched at the site, oldest first.
    function providersOf(bytes32 site) external view returns (address[] memory);

    /// @notice What a provider has vouched for.
    /// @return isKeyVouched Whether it answers for new posts of this custodian key.
    /// @return vouchedAt When it last vouched for the meter keys, or zero.
    /// @return revision The site's revision then.
    function vouchOf(bytes32 site, address provider, address custodianKey)
        external
        view
        returns (bool isKeyVouched, uint40 vouchedAt, uint64 revision);
}
