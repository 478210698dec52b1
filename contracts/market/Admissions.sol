// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

import {IAdmissions} from "../interfaces/IAdmissions.sol";
import {ILedger} from "../interfaces/ILedger.sol";
import {IMarket} from "../interfaces/IMarket.sol";
import {IRegistry} from "../interfaces/IRegistry.sol";
import {MarketPart} from "./MarketPart.sol";

/// @title Sledger's admissions
/// @notice See `IAdmissions`. It has no owner, holds no money, and cannot be upgraded.
/// @dev A meter key that is listed twice in a row, as when governance takes back a change, is one key.
contract Admissions is IAdmissions, MarketPart {
    struct Vouch {
        uint40 madeAt;
        uint64 revision;
        mapping(address custodianKey => Span) keys;
    }

    struct Span {
        uint40 from;
        uint40 until;
    }

    uint40 private constant NO_END = type(uint40).max;

    mapping(bytes32 site => mapping(address provider => Vouch)) private _vouches;
    mapping(bytes32 site => address[]) private _providers;

    // solhint-disable-next-line no-empty-blocks
    constructor(IMarket market_, ILedger ledger_) MarketPart(market_, ledger_) {}

    /// @inheritdoc IAdmissions
    function vouch(bytes32 site, address provider, address custodianKey, uint64 revision) external {
        IRegistry.Site memory listed = REGISTRY.getSite(site);
        if (provider != listed.operator || (msg.sender != provider && msg.sender != address(MARKET))) {
            revert NotOperator(site, msg.sender);
        }
        if (revision != listed.revision) revert ListingChanged(site);
        Vouch storage vouched = _vouches[site][provider];
        if (vouched.madeAt == 0) _providers[site].push(provider);
        (vouched.madeAt, vouched.revision) = (uint40(block.timestamp), revision);

        Span storage span = vouched.keys[custodianKey];
        // Vouching again must not wipe out a fault that has yet to be challenged.
        if (span.from == 0) span.from = uint40(block.timestamp);
        span.until = NO_END;
        emit Vouched(site, provider, custodianKey, revision);
    }

    /// @inheritdoc IAdmissions
    function disown(bytes32 site, address custodianKey) external {
        Span storage span = _vouches[site][msg.sender].keys[custodianKey];
        if (span.until != NO_END) revert KeyNotVouched(site, custodianKey);
        span.until = uint40(block.timestamp);
        emit Disowned(site, msg.sender, custodianKey);
    }

    /// @inheritdoc IAdmissions
    function admit(bytes32 machineId, uint256 until) external view returns (IMarket.Admission memory) {
        IRegistry.Machine memory machine = REGISTRY.getMachine(machineId);
        IRegistry.Site memory site = REGISTRY.getSite(machine.site);
        uint32 offerId = MARKET.offerFor(machineId, machine.site, site.operator, machine.model);
        if (site.key == address(0) || site.suspended || _isBehind(machine.site, site.firstHour)) {
            revert SiteNotPosting(machine.site);
        }
        uint256 index = _presentKey(machine.meterKeys);
        if (
            machine.status != IRegistry.Status.InService || block.timestamp < machine.firstHour
                || Math.max(until, block.timestamp + 1) > _signsUntil(machine, index)
        ) revert NotInService(machineId);

        Vouch storage vouched = _vouches[machine.site][site.operator];
        if (vouched.keys[site.key].until != NO_END) revert KeyNotVouched(machine.site, site.key);
        // A key is listed before it starts, so one that had started was there to be seen.
        IRegistry.MeterKey memory meter = machine.meterKeys[index];
        if (meter.fromHour > vouched.madeAt && site.revision != vouched.revision) {
            revert MeterNotVouched(machineId);
        }
        return IMarket.Admission(offerId, machine.gpus, meter.key, uint32(index), uint32(site.revision));
    }

    /// @inheritdoc IAdmissions
    function signsUntil(bytes32 machineId, uint256 keyIndex) external view returns (uint256) {
        return _signsUntil(REGISTRY.getMachine(machineId), keyIndex);
    }

    /// @inheritdoc IAdmissions
    function operatorOf(bytes32 site) external view returns (address) {
        return REGISTRY.getSite(site).operator;
    }

    /// @inheritdoc IAdmissions
    function gpusOf(bytes32 machineId) external view returns (uint256) {
        return REGISTRY.getMachine(machineId).gpus;
    }

    /// @inheritdoc IAdmissions
    function answerFor(bytes32 site, address custodianKey, uint256 postedAt) external view returns (address) {
        address[] storage providers = _providers[site];
        for (uint256 i = providers.length; i != 0; --i) {
            address provider = providers[i - 1];
            Span storage span = _vouches[site][provider].keys[custodianKey];
            if (postedAt < span.from || postedAt > span.until) continue;
            IMarket.Bond memory bond = MARKET.bondOf(site, provider);
            if (bond.since != 0 && bond.since <= postedAt && (bond.until == 0 || postedAt <= bond.until)) {
                return provider;
            }
        }
        return address(0);
    }

    /// @inheritdoc IAdmissions
    function providersOf(bytes32 site) external view returns (address[] memory) {
        return _providers[site];
    }

    /// @inheritdoc IAdmissions
    function vouchOf(bytes32 site, address provider, address custodianKey)
        external
        view
        returns (bool isKeyVouched, uint40 vouchedAt, uint64 revision)
    {
        Vouch storage vouched = _vouches[site][provider];
        return (vouched.keys[custodianKey].until == NO_END, vouched.madeAt, vouched.revision);
    }

    /// @dev Whether an hour that ended a day ago is not posted. Hours are posted in order, so one look tells.
    function _isBehind(bytes32 site, uint256 firstHour) private view returns (bool) {
        uint256 hour = block.timestamp - block.timestamp % 1 hours - 25 hours;
        return hour >= firstHour && LEDGER.getHour(site, uint64(hour)).postedAt == 0;
    }

    /// @dev Where the key that signs now is first listed.
    function _presentKey(IRegistry.MeterKey[] memory keys) private view returns (uint256 first) {
        for (uint256 i = 1; i < keys.length && keys[i].fromHour <= block.timestamp; ++i) {
            if (keys[i].key != keys[first].key) first = i;
        }
    }

    function _signsUntil(IRegistry.Machine memory machine, uint256 index) private pure returns (uint256) {
        IRegistry.MeterKey[] memory keys = machine.meterKeys;
        uint256 retiresAt = uint256(machine.lastHour) + 1 hours;
        for (uint256 i = index + 1; i < keys.length; ++i) {
            if (keys[i].key != keys[index].key) return Math.min(keys[i].fromHour, retiresAt);
        }
        return retiresAt;
    }
}
