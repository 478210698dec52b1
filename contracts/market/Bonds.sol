// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {SafeCast} from "@openzeppelin/contracts/utils/math/SafeCast.sol";

import {IAdmissions} from "../interfaces/IAdmissions.sol";
import {IBonds} from "../interfaces/IBonds.sol";
import {IMarket} from "../interfaces/IMarket.sol";
import {ISettlement} from "../interfaces/ISettlement.sol";
import {BPS, FINALITY} from "../libraries/Limits.sol";
import {Vault} from "./Vault.sol";

/// @title The part of the Market that holds bonds
/// @notice See `IBonds`. A bond is locked money in its provider's own balance.
abstract contract Bonds is IBonds, Vault {
    /// @dev A `Bond`, with all that a payment needs in its first slot.
    struct Stake {
        uint72 amount;
        uint72 reserved;
        uint32 newestBooking;
        uint40 until;
        uint40 since;
        address agent;
        uint128 leaving;
        uint40 leavesAt;
    }

    ISettlement internal immutable SETTLEMENT;
    IAdmissions internal immutable ADMISSIONS;
    address internal immutable TREASURY;
    uint32 internal immutable COOL_DOWN;
    uint16 internal immutable SLASH_BPS;
    uint16 internal immutable REWARD_BPS;

    mapping(bytes32 site => mapping(address provider => Stake)) internal _bonds;
    mapping(bytes32 site => address) private _latestProviders;

    constructor(ISettlement settlement, address admissions, IMarket.Terms memory terms) {
        _requirePayable(terms.treasury);
        // With all of a slash as its reward, a provider could challenge itself for nothing.
        if (
            terms.coolDown <= FINALITY || terms.slashBps == 0 || terms.slashBps > BPS
                || terms.rewardBps >= BPS
        ) {
            revert InvalidTerms();
        }
        SETTLEMENT = settlement;
        ADMISSIONS = IAdmissions(admissions);
        TREASURY = terms.treasury;
        COOL_DOWN = terms.coolDown;
        SLASH_BPS = terms.slashBps;
        REWARD_BPS = terms.rewardBps;
    }

    /// @inheritdoc IBonds
    function addBond(bytes32 site, uint128 amount, address custodianKey, uint64 revision) external {
        if (msg.sender != _operator(site)) revert NotOperator(site, msg.sender);
        _requireNotInvoiced(site);
        Stake storage bond = _bonds[site][msg.sender];
        if (bond.since == 0) {
            bond.since = uint40(block.timestamp);
            ADMISSIONS.vouch(site, msg.sender, custodianKey, revision);
        }
        // Its bookings learn of their ending from `until`.
        if (bond.until != 0 && bond.newestBooking != 0) {
            revert FormerBookingsRemain(site, bond.newestBooking);
        }
        bond.until = 0;
        address latest = _latestProviders[site];
        if (latest != address(0) && latest != msg.sender) _evict(site, latest);
        _latestProviders[site] = msg.sender;

        _lock(msg.sender, amount);
        bond.amount += SafeCast.toUint72(amount);
        emit Bonded(site, msg.sender, amount);
    }

    /// @inheritdoc IBonds
    function unbond(bytes32 site, uint128 amount) external {
        _unbond(site, msg.sender, _ownBond(site), amount);
    }

    /// @inheritdoc IBonds
    function evictBond(bytes32 site, address provider) external {
        Stake storage bond = _bonds[site][provider];
        if (bond.since == 0 || provider == _operator(site)) revert NoFormerBond(site);
        _evict(site, provider);
        // Adding to what is leaving would put off its provider's collecting it.
        if (bond.leaving == 0 && _free(bond) != 0) _unbond(site, provider, bond, _free(bond));
    }

    /// @inheritdoc IBonds
    function collectBond(bytes32 site, address provider) external {
        Stake storage bond = _bonds[site][provider];
        uint128 amount = bond.leaving;
        if (amount == 0) revert ZeroAmount();
        if (block.timestamp < bond.leavesAt) revert CoolingDown(site, bond.leavesAt);
        bond.leaving = 0;
        _unlock(provider, provider, amount);
        emit Unbonded(site, provider, amount);
    }

    /// @inheritdoc IBonds
    function setAgent(bytes32 site, address agent) external {
        _ownBond(site).agent = agent;
        emit AgentSet(site, agent);
    }

    /// @inheritdoc IBonds
    function getBond(bytes32 site) external view returns (Bond memory) {
        return bondOf(site, _latestProviders[site]);
    }

    /// @inheritdoc IBonds
    function bondOf(bytes32 site, address provider) public view returns (Bond memory shown) {
        Stake storage bond = _bonds[site][provider];
        (shown.provider, shown.agent, shown.since, shown.until) =
        (provider, bond.agent, bond.since, bond.until);
        (shown.amount, shown.reserved, shown.newestBooking) = (bond.amount, bond.reserved, bond.newestBooking);
        (shown.leaving, shown.leavesAt) = (bond.leaving, bond.leavesAt);
    }

    function _slash(bytes32 site, address provider, address challenger) internal {
        Stake storage bond = _bonds[site][provider];
        uint128 amount = uint128(Math.ceilDiv((uint256(bond.amount) + bond.leaving) * SLASH_BPS, BPS));
        if (amount == 0) revert NothingToSlash(site);
        _take(bond, amount);
        uint128 reward = uint128(uint256(amount) * REWARD_BPS / BPS);
        _unlock(provider, challenger, reward);
        _unlock(provider, TREASURY, amount - reward);
        emit Slashed(site, challenger, amount, reward);
    }

    /// @dev What is leaving goes first, so that as few bookings as can be lose their cover.
    function _take(Stake storage bond, uint128 amount) internal {
        uint128 ofLeaving = uint128(Math.min(amount, bond.leaving));
        bond.leaving -= ofLeaving;
        bond.amount -= uint72(amount - ofLeaving);
    }

    function _requireFree(bytes32 site, Stake storage bond, uint128 amount) internal view {
        if (amount > _free(bond)) revert BondTooLow(site, _free(bond), amount);
    }

    function _requireNotInvoiced(bytes32 site) internal view {
        if (SETTLEMENT.firstDayOf(site) != 0) revert SiteInvoiced(site);
    }

    function _ownBond(bytes32 site) internal view returns (Stake storage bond) {
        bond = _bonds[site][msg.sender];
        if (bond.since == 0) revert NotProvider(site, msg.sender);
    }

    function _free(Stake storage bond) internal view returns (uint128) {
        return uint128(Math.saturatingSub(bond.amount, bond.reserved));
    }

    function _evict(bytes32 site, address provider) private {
        Stake storage bond = _bonds[site][provider];
        if (bond.until != 0) return;
        bond.until = uint40(block.timestamp);
        emit Evicted(site, provider);
    }

    function _unbond(bytes32 site, address provider, Stake storage bond, uint128 amount) private {
        if (amount == 0) revert ZeroAmount();
        _requireFree(site, bond, amount);
        bond.amount -= uint72(amount);
        bond.leaving += amount;
        bond.leavesAt = uint40(block.timestamp) + COOL_DOWN;
        emit Unbonding(site, provider, amount, bond.leavesAt);
    }

    function _operator(bytes32 site) private view returns (address) {
        return ADMISSIONS.operatorOf(site);
    }
}
