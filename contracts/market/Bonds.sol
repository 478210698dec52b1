// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

import {IBonds} from "../interfaces/IBonds.sol";
import {IMarket} from "../interfaces/IMarket.sol";
import {IRegistry} from "../interfaces/IRegistry.sol";
import {BPS, FINALITY} from "../libraries/Limits.sol";
import {Vault} from "./Vault.sol";

/// @title The part of the Market that holds bonds
/// @notice See `IBonds`. A bond is locked money in its provider's own balance.
abstract contract Bonds is IBonds, Vault {
    IRegistry internal immutable REGISTRY;
    address internal immutable TREASURY;
    uint32 internal immutable COOL_DOWN;
    uint16 internal immutable SLASH_BPS;
    uint16 internal immutable REWARD_BPS;

    mapping(bytes32 site => Bond) internal _bonds;

    constructor(address registry, IMarket.Terms memory terms) {
        _requirePayable(terms.treasury);
        // With all of a slash as its reward, a provider could challenge itself for nothing.
        if (
            terms.coolDown <= FINALITY || terms.slashBps == 0 || terms.slashBps > BPS
                || terms.rewardBps >= BPS
        ) {
            revert InvalidTerms();
        }
        REGISTRY = IRegistry(registry);
        TREASURY = terms.treasury;
        COOL_DOWN = terms.coolDown;
        SLASH_BPS = terms.slashBps;
        REWARD_BPS = terms.rewardBps;
    }

    /// @inheritdoc IBonds
    function addBond(bytes32 site, uint128 amount) external {
        if (msg.sender != _operator(site)) revert NotOperator(site, msg.sender);
        Bond storage bond = _bonds[site];
        if (bond.provider != msg.sender) {
            if (bond.amount != 0 || bond.leaving != 0 || bond.newestBooking != 0) {
                revert FormerBondRemains(site, bond.provider);
            }
            (bond.provider, bond.since, bond.agent) = (msg.sender, uint40(block.timestamp), address(0));
        }
        _lock(msg.sender, amount);
        bond.amount += amount;
        bond.until = 0;
        emit Bonded(site, msg.sender, amount);
    }

    /// @inheritdoc IBonds
    function unbond(bytes32 site, uint128 amount) external {
        Bond storage bond = _ownBond(site);
        // By starting the cool-down again and again, it could keep its successor from ever bonding.
        if (bond.until != 0 && msg.sender != _operator(site)) revert NotOperator(site, msg.sender);
        _unbond(site, bond, amount);
    }

    /// @inheritdoc IBonds
    function evictBond(bytes32 site) external {
        Bond storage bond = _bonds[site];
        if (bond.provider == address(0) || bond.provider == _operator(site)) revert NoFormerBond(site);
        if (bond.until == 0) {
            bond.until = uint40(block.timestamp);
            emit Evicted(site, bond.provider);
        }
        // Adding to what is leaving would put off its provider's collecting it.
        if (bond.leaving == 0 && _free(bond) != 0) _unbond(site, bond, _free(bond));
    }

    /// @inheritdoc IBonds
    function collectBond(bytes32 site) external {
        Bond storage bond = _bonds[site];
        uint128 amount = bond.leaving;
        if (amount == 0) revert ZeroAmount();
        if (block.timestamp < bond.leavesAt) revert CoolingDown(site, bond.leavesAt);
        bond.leaving = 0;
        _unlock(bond.provider, bond.provider, amount);
        emit Unbonded(site, bond.provider, amount);
    }

    /// @inheritdoc IBonds
    function setAgent(bytes32 site, address agent) external {
        _ownBond(site).agent = agent;
        emit AgentSet(site, agent);
    }

    /// @inheritdoc IBonds
    function getBond(bytes32 site) external view returns (Bond memory) {
        return _bonds[site];
    }

    function _reserve(bytes32 site, uint128 amount) internal {
        Bond storage bond = _bonds[site];
        if (amount > _free(bond)) revert BondTooLow(site, _free(bond), amount);
        bond.reserved += amount;
    }

    /// @dev What is leaving goes first, so that as few bookings as can be lose their cover.
    function _slash(bytes32 site, uint256 postedAt, address challenger) internal {
        Bond storage bond = _bonds[site];
        uint128 amount = uint128(Math.ceilDiv((uint256(bond.amount) + bond.leaving) * SLASH_BPS, BPS));
        if (amount == 0 || postedAt < bond.since || (bond.until != 0 && postedAt > bond.until)) {
            revert NothingToSlash(site);
        }

        uint128 ofLeaving = uint128(Math.min(amount, bond.leaving));
        bond.leaving -= ofLeaving;
        bond.amount -= amount - ofLeaving;
        uint128 reward = uint128(uint256(amount) * REWARD_BPS / BPS);
        _unlock(bond.provider, challenger, reward);
        _unlock(bond.provider, TREASURY, amount - reward);
        emit Slashed(site, challenger, amount, reward);
    }

    function _ownBond(bytes32 site) internal view returns (Bond storage bond) {
        bond = _bonds[site];
        if (msg.sender != bond.provider) revert NotProvider(site, msg.sender);
    }

    function _unbond(bytes32 site, Bond storage bond, uint128 amount) private {
        if (amount == 0) revert ZeroAmount();
        if (amount > _free(bond)) revert BondTooLow(site, _free(bond), amount);
        bond.amount -= amount;
        bond.leaving += amount;
        bond.leavesAt = uint40(block.timestamp) + COOL_DOWN;
        emit Unbonding(site, amount, bond.leavesAt);
    }

    function _operator(bytes32 site) private view returns (address) {
        return REGISTRY.getSite(site).operator;
    }

    function _free(Bond storage bond) private view returns (uint128) {
        return uint128(Math.saturatingSub(bond.amount, bond.reserved));
    }
}
