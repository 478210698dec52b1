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
        uint32 madeAt;
        uint32 revision;
        // These two spare most bookings a look at `keys` and at the Ledger.
        address lastKey;
        uint32 postingUntil;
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
        (vouched.madeAt, vouched.revision, vouched.lastKey) =
        (uint32(block.timestamp), uint32(revision), custodianKey);

        Span storage span = vouched.keys[custodianKey];
        // Vouching again must not wipe out a fault that has yet to be challenged.
        if (span.from == 0) span.from = uint40(block.timestamp);
        span.until = NO_END;
        emit Vouched(site, provider, custodianKey, revision);
    }

    /// @inheritdoc IAdmissions
    function disown(bytes32 site, address custodianKey) external {
        Vouch storage vouched = _vouches[site][msg.sender];
        Span storage span = vouched.keys[custodianKey];
        if (span.until != NO_END) revert KeyNotVouched(site, custodianKey);
        span.until = uint40(block.timestamp);
        delete vouched.lastKey;
        emit Disowned(site, msg.sender, custodianKey);
    }

    /// @inheritdoc IAdmissions
    function enter(bytes32 machineId, uint256 until) external returns (IMarket.Admission memory admission) {
        uint256 postingUntil;
        (admission, postingUntil) = _admit(machineId, until);
        if (postingUntil != 0) {
            _vouches[admission.site][admission.provider].postingUntil = uint32(postingUntil);
        }
    }

    /// @inheritdoc IAdmissions
    function admit(bytes32 machineId, uint256 until)
        external
        view
        returns (IMarket.Admission memory admission)
    {
        (admission,) = _admit(machineId, until);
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

    /// @dev `postingUntil` is zero unless the Ledger had to be read.
    function _admit(bytes32 machineId, uint256 until)
        private
        view
        returns (IMarket.Admission memory admission, uint256 postingUntil)
    {
        IRegistry.Machine memory machine = REGISTRY.getMachine(machineId);
        IRegistry.Site memory site = REGISTRY.getSite(machine.site);
        admission.offerId = MARKET.offerFor(machineId, machine.site, site.operator, machine.model);
        if (site.key == address(0) || site.suspended) revert SiteNotPosting(machine.site);
        Vouch storage vouched = _vouches[machine.site][site.operator];
        if (block.timestamp >= vouched.postingUntil) {
            postingUntil = _postingUntil(machine.site, site.firstHour);
        }
        uint256 index = _presentKey(machine.meterKeys);
        if (
            machine.status != IRegistry.Status.InService || block.timestamp < machine.firstHour
                || Math.max(until, block.timestamp + 1) > _signsUntil(machine, index)
        ) revert NotInService(machineId);

        if (site.key != vouched.lastKey && vouched.keys[site.key].until != NO_END) {
            revert KeyNotVouched(machine.site, site.key);
        }
        // A key is listed before it starts, so one that had started was there to be seen.
        IRegistry.MeterKey memory meter = machine.meterKeys[index];
        if (meter.fromHour > vouched.madeAt && uint32(site.revision) != vouched.revision) {
            revert MeterNotVouched(machineId);
        }
        (admission.site, admission.provider, admission.revision) =
        (machine.site, site.operator, site.revision);
        (admission.gpuCount, admission.meter, admission.keyIndex) = (machine.gpus, meter.key, index);
    }

    /// @dev A site is behind when an hour that ended a day ago is not posted. Hours are posted in order, so a recent
    /// one shows that it cannot be for a day to come.
    function _postingUntil(bytes32 site, uint256 firstHour) private view returns (uint256) {
        uint256 thisHour = block.timestamp - block.timestamp % 1 hours;
        if (_isPosted(site, thisHour - 2 hours)) return thisHour + 24 hours;
        if (thisHour - 25 hours < firstHour || _isPosted(site, thisHour - 25 hours)) {
            return thisHour + 1 hours;
        }
        revert SiteNotPosting(site);
    }

    function _isPosted(bytes32 site, uint256 hour) private view returns (bool) {
        return LEDGER.getHour(site, uint64(hour)).postedAt != 0;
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
