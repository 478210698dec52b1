// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {Ownable, Ownable2Step} from "@openzeppelin/contracts/access/Ownable2Step.sol";
import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

import {IRegistry} from "./interfaces/IRegistry.sol";
import {Ids} from "./libraries/Ids.sol";
import {FINALITY, MAX_GPUS, MAX_MACHINES} from "./libraries/Limits.sol";

/// @title The Sledger Registry
/// @notice See `IRegistry`. It cannot be upgraded.
contract Registry is IRegistry, Ownable2Step {
    struct KeyPlace {
        bytes32 site;
        uint32 index;
    }

    uint40 private constant NO_LAST_HOUR = type(uint40).max;

    mapping(bytes32 site => Site) private _sites;
    mapping(bytes32 site => mapping(uint256 index => CustodianKey)) private _keys;
    mapping(address key => KeyPlace) private _keyPlaces;
    mapping(address account => bool) private _everOwnerOrOperator;

    mapping(bytes32 machineId => Machine) private _machines;
    mapping(bytes32 site => mapping(uint256 index => bytes32 machineId)) private _machineIds;
    /// @dev Machines that start, less those that have just ended. The Ledger sums these as it goes.
    mapping(bytes32 site => mapping(uint256 hourStart => int256)) private _countChanges;

    constructor(address governance) Ownable(governance) {}

    // Sites

    /// @inheritdoc IRegistry
    function addSite(bytes32 site, uint40 firstHour, address operator, address key) external onlyOwner {
        if (!Ids.isValid(site)) revert InvalidId(site);
        if (_sites[site].firstHour != 0) revert IdTaken(site);
        firstHour = _movedUp(firstHour, 0);
        _sites[site].firstHour = firstHour;
        emit SiteAdded(site, firstHour);
        _setOperator(site, operator);
        _nameKey(site, key);
    }

    /// @inheritdoc IRegistry
    function setOperator(bytes32 site, address operator) external onlyOwner {
        _setOperator(site, operator);
    }

    // Custodian keys

    /// @inheritdoc IRegistry
    function nameKey(bytes32 site, address key) external onlyOwner {
        _nameKey(site, key);
    }

    /// @inheritdoc IRegistry
    function acceptKey(bytes32 site) external {
        Site storage listed = _site(site);
        if (msg.sender != listed.nextKey) revert NotNamedKey(site, msg.sender);
        // Since it was named, the address may have accepted another site or been given another role.
        _requireFreshKey(msg.sender);

        uint32 index = listed.keyCount++;
        listed.key = msg.sender;
        listed.nextKey = address(0);
        listed.suspended = false;
        _keys[site][index] =
            CustodianKey({key: msg.sender, acceptedAt: uint40(block.timestamp), voidSince: 0});
        _keyPlaces[msg.sender] = KeyPlace(site, index);
        emit KeyAccepted(site, msg.sender, index);
    }

    /// @inheritdoc IRegistry
    function suspendKey(bytes32 site) external {
        Site storage listed = _site(site);
        if (msg.sender != listed.operator && msg.sender != owner()) revert NotOperator(site, msg.sender);
        if (listed.key == address(0) || listed.suspended) revert NoKeyToSuspend(site);
        listed.suspended = true;
        emit KeySuspended(site, listed.key, msg.sender);
        if (listed.nextKey != address(0)) _nameKey(site, address(0));
    }

    /// @inheritdoc IRegistry
    function resumeKey(bytes32 site, address key) external onlyOwner {
        Site storage listed = _site(site);
        if (!listed.suspended || listed.key != key) revert NotSuspended(site, key);
        listed.suspended = false;
        emit KeyResumed(site, key);
    }

    /// @inheritdoc IRegistry
    function revokeKey(address key, uint40 since) external onlyOwner {
        KeyPlace memory place = _keyPlaces[key];
        if (place.site == 0) revert UnknownKey(key);
        CustodianKey storage revoked = _keys[place.site][place.index];

        uint40 voidSince = uint40(Math.max(Math.min(since, block.timestamp), block.timestamp - FINALITY));
        if (revoked.voidSince != 0 && revoked.voidSince <= voidSince) {
            revert AlreadyRevoked(key, revoked.voidSince);
        }
        revoked.voidSince = voidSince;

        Site storage listed = _sites[place.site];
        if (listed.key == key) (listed.key, listed.suspended) = (address(0), false);
        emit KeyRevoked(place.site, key, voidSince);
    }

    // Machines

    /// @inheritdoc IRegistry
    function enrolMachines(bytes32 site, Enrolment[] calldata enrolments) external onlyOwner {
        if (_site(site).machineCount + enrolments.length > MAX_MACHINES) revert SiteFull(site);
        for (uint256 i; i < enrolments.length; ++i) {
            _enrol(site, enrolments[i]);
        }
    }

    /// @inheritdoc IRegistry
    function retireMachine(bytes32 machineId, uint40 lastHour) external onlyOwner {
        Machine storage machine = _machine(machineId);
        bytes32 site = machine.site;
        if (machine.lastHour != NO_LAST_HOUR) {
            uint256 oldEnd = uint256(machine.lastHour) + 1 hours;
            if (oldEnd <= block.timestamp) revert AlreadyRetired(machineId, machine.lastHour);
            ++_countChanges[site][oldEnd];
        }

        if (lastHour % 1 hours != 0) revert NotWholeHour(lastHour);
        uint256 end = Math.max(uint256(lastHour) + 1 hours, _movedUp(0, machine.firstHour));
        --_countChanges[site][end];
        machine.lastHour = uint40(end - 1 hours);
        ++_sites[site].revision;
        emit MachineRetired(site, machineId, machine.lastHour);
    }

    /// @inheritdoc IRegistry
    function setMeterKey(bytes32 machineId, address key, uint40 fromHour) external onlyOwner {
        _setMeterKey(machineId, key, fromHour);
    }

    /// @inheritdoc IRegistry
    function logStatus(bytes32 machineId, Status status, bytes32 photos, string calldata note) public {
        Machine storage machine = _operatedMachine(machineId);
        machine.status = status;
        emit StatusLogged(machine.site, machineId, status, photos, note);
    }

    /// @inheritdoc IRegistry
    function logInspection(bytes32 machineId, bool intact, bytes32 photos, string calldata note) external {
        emit SealInspected(_operatedMachine(machineId).site, machineId, intact, photos, note);
        if (!intact) logStatus(machineId, Status.SealBroken, photos, note);
    }

    // Views

    /// @inheritdoc IRegistry
    function getSite(bytes32 site) external view returns (Site memory) {
        return _site(site);
    }

    /// @inheritdoc IRegistry
    function getMachine(bytes32 machineId) external view returns (Machine memory) {
        return _machine(machineId);
    }

    /// @inheritdoc IRegistry
    function getMachines(bytes32 site, uint32 offset, uint32 limit)
        external
        view
        returns (bytes32[] memory machineIds, Machine[] memory machines)
    {
        uint256 count = Math.min(limit, Math.saturatingSub(_site(site).machineCount, offset));
        machineIds = new bytes32[](count);
        machines = new Machine[](count);
        for (uint256 i; i < count; ++i) {
            machineIds[i] = _machineIds[site][offset + i];
            machines[i] = _machines[machineIds[i]];
        }
    }

    /// @inheritdoc IRegistry
    function getKey(bytes32 site, uint32 keyIndex) external view returns (CustodianKey memory) {
        return _keys[site][keyIndex];
    }

    /// @inheritdoc IRegistry
    function gpusInService(bytes32 site, bytes32 machineId, uint64 hourStart) external view returns (uint8) {
        Machine storage machine = _machines[machineId];
        bool listed = machine.site == site && machine.firstHour <= hourStart && hourStart <= machine.lastHour;
        return listed ? machine.gpus : 0;
    }

    /// @inheritdoc IRegistry
    function postingTerms(bytes32 site, uint64 hourStart)
        external
        view
        returns (address key, uint32 keyCount, uint40 firstHour, int256 countChange)
    {
        Site storage listed = _sites[site];
        key = listed.suspended ? address(0) : listed.key;
        return (key, listed.keyCount, listed.firstHour, _countChanges[site][hourStart]);
    }

    // Governance

    /// @notice Always reverts.
    function renounceOwnership() public pure override {
        revert GovernanceRequired();
    }

    function _transferOwnership(address governance) internal override {
        _barFromCustody(governance);
        super._transferOwnership(governance);
    }

    // Internals

    function _setOperator(bytes32 site, address operator) private {
        if (operator == address(0)) revert ZeroAddress();
        _barFromCustody(operator);
        _site(site).operator = operator;
        emit OperatorSet(site, operator);
    }

    function _nameKey(bytes32 site, address key) private {
        _requireFreshKey(key);
        _site(site).nextKey = key;
        emit KeyNamed(site, key);
    }

    function _enrol(bytes32 site, Enrolment calldata enrolment) private {
        bytes32 machineId = enrolment.machineId;
        Machine storage machine = _machines[machineId];
        if (!Ids.isValid(machineId)) revert InvalidId(machineId);
        if (machine.site != 0) revert IdTaken(machineId);
        if (enrolment.gpus == 0 || enrolment.gpus > MAX_GPUS) {
            revert InvalidGpuCount(machineId, enrolment.gpus);
        }

        Site storage listed = _sites[site];
        uint40 firstHour = _movedUp(enrolment.firstHour, listed.firstHour);
        machine.site = site;
        machine.gpus = enrolment.gpus;
        machine.firstHour = firstHour;
        machine.lastHour = NO_LAST_HOUR;
        machine.model = enrolment.model;
        _machineIds[site][listed.machineCount++] = machineId;
        ++_countChanges[site][firstHour];
        emit MachineEnrolled(site, machineId, enrolment.gpus, firstHour, enrolment.model, enrolment.serials);
        _setMeterKey(machineId, enrolment.meterKey, firstHour);
    }

    function _setMeterKey(bytes32 machineId, address key, uint40 fromHour) private {
        if (key == address(0)) revert ZeroAddress();
        Machine storage machine = _machine(machineId);
        fromHour = _movedUp(fromHour, machine.firstHour);

        // Only keys that are still to come are dropped, so every signed sample keeps its key.
        MeterKey[] storage keys = machine.meterKeys;
        while (keys.length != 0 && keys[keys.length - 1].fromHour >= fromHour) keys.pop();
        keys.push(MeterKey(key, fromHour));
        ++_sites[machine.site].revision;
        emit MeterKeySet(machine.site, machineId, key, fromHour);
    }

    function _barFromCustody(address account) private {
        if (_keyPlaces[account].site != 0) revert RoleConflict(account);
        _everOwnerOrOperator[account] = true;
    }

    function _requireFreshKey(address key) private view {
        if (_keyPlaces[key].site != 0) revert KeyAlreadyUsed(key);
        if (_everOwnerOrOperator[key]) revert RoleConflict(key);
    }

    /// @dev The latest of `hourStart`, `earliest` and the next hour.
    function _movedUp(uint40 hourStart, uint40 earliest) private view returns (uint40) {
        if (hourStart % 1 hours != 0) revert NotWholeHour(hourStart);
        uint256 nextHour = (block.timestamp / 1 hours + 1) * 1 hours;
        return uint40(Math.max(Math.max(hourStart, earliest), nextHour));
    }

    function _site(bytes32 site) private view returns (Site storage listed) {
        listed = _sites[site];
        if (listed.firstHour == 0) revert UnknownSite(site);
    }

    function _machine(bytes32 machineId) private view returns (Machine storage machine) {
        machine = _machines[machineId];
        if (machine.site == 0) revert UnknownMachine(machineId);
    }

    function _operatedMachine(bytes32 machineId) private view returns (Machine storage machine) {
        machine = _machine(machineId);
        if (msg.sender != _sites[machine.site].operator) revert NotOperator(machine.site, msg.sender);
    }
}
