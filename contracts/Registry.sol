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
    /// @dev A `Site`, with all that a post needs in its first slot.
    struct Listing {
        address key;
        uint24 keyCount;
        uint40 firstHour;
        bool suspended;
        // The number of the last hour for which a change of count was ever set. Later posts look none up.
        uint24 lastChange;
        address operator;
        uint32 machineCount;
        uint64 revision;
        address nextKey;
    }

    /// @dev A `Machine` is stored in two parts. This one is found by the id alone.
    struct Hardware {
        bytes32 site;
        string model;
        MeterKey[] meterKeys;
    }

    /// @dev This one is found by the site too, so that one slot tells whether a record's machine is listed.
    struct Service {
        uint8 gpus;
        uint40 firstHour;
        uint40 lastHour;
        Status status;
    }

    struct KeyPlace {
        bytes32 site;
        uint32 index;
    }

    uint40 private constant NO_LAST_HOUR = type(uint40).max;

    mapping(bytes32 site => Listing) private _sites;
    mapping(bytes32 site => mapping(uint256 index => CustodianKey)) private _keys;
    mapping(address key => KeyPlace) private _keyPlaces;
    mapping(address account => bool) private _everOwnerOrOperator;

    mapping(bytes32 machineId => Hardware) private _machines;
    mapping(bytes32 site => mapping(bytes32 machineId => Service)) private _services;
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
        Listing storage listed = _site(site);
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
        Listing storage listed = _site(site);
        if (msg.sender != listed.operator && msg.sender != owner()) revert NotOperator(site, msg.sender);
        if (listed.key == address(0) || listed.suspended) revert NoKeyToSuspend(site);
        listed.suspended = true;
        emit KeySuspended(site, listed.key, msg.sender);
        if (listed.nextKey != address(0)) _nameKey(site, address(0));
    }

    /// @inheritdoc IRegistry
    function resumeKey(bytes32 site, address key) external onlyOwner {
        Listing storage listed = _site(site);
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

        Listing storage listed = _sites[place.site];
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
        bytes32 site = _siteOf(machineId);
        Service storage machine = _services[site][machineId];
        if (machine.lastHour != NO_LAST_HOUR) {
            uint256 oldEnd = uint256(machine.lastHour) + 1 hours;
            if (oldEnd <= block.timestamp) revert AlreadyRetired(machineId, machine.lastHour);
            _changeCount(site, oldEnd, 1);
        }

        if (lastHour % 1 hours != 0) revert NotWholeHour(lastHour);
        uint256 end = Math.max(uint256(lastHour) + 1 hours, _movedUp(0, machine.firstHour));
        _changeCount(site, end, -1);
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
        bytes32 site = _operatedSiteOf(machineId);
        _services[site][machineId].status = status;
        emit StatusLogged(site, machineId, status, photos, note);
    }

    /// @inheritdoc IRegistry
    function logInspection(bytes32 machineId, bool intact, bytes32 photos, string calldata note) external {
        emit SealInspected(_operatedSiteOf(machineId), machineId, intact, photos, note);
        if (!intact) logStatus(machineId, Status.SealBroken, photos, note);
    }

    // Views

    /// @inheritdoc IRegistry
    function getSite(bytes32 site) external view returns (Site memory) {
        Listing storage listed = _site(site);
        return Site({
            key: listed.key,
            keyCount: listed.keyCount,
            firstHour: listed.firstHour,
            suspended: listed.suspended,
            operator: listed.operator,
            machineCount: listed.machineCount,
            revision: listed.revision,
            nextKey: listed.nextKey
        });
    }

    /// @inheritdoc IRegistry
    function getMachine(bytes32 machineId) public view returns (Machine memory) {
        bytes32 site = _siteOf(machineId);
        Service storage service = _services[site][machineId];
        return Machine({
            site: site,
            gpus: service.gpus,
            firstHour: service.firstHour,
            lastHour: service.lastHour,
            status: service.status,
            model: _machines[machineId].model,
            meterKeys: _machines[machineId].meterKeys
        });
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
            machines[i] = getMachine(machineIds[i]);
        }
    }

    /// @inheritdoc IRegistry
    function getKey(bytes32 site, uint32 keyIndex) external view returns (CustodianKey memory) {
        return _keys[site][keyIndex];
    }

    /// @inheritdoc IRegistry
    function gpusInService(bytes32 site, bytes32 machineId, uint64 hourStart) external view returns (uint8) {
        Service storage service = _services[site][machineId];
        return service.firstHour <= hourStart && hourStart <= service.lastHour ? service.gpus : 0;
    }

    /// @inheritdoc IRegistry
    function postingTerms(bytes32 site, uint64 hourStart)
        external
        view
        returns (address key, uint32 keyCount, uint40 firstHour, int256 countChange)
    {
        Listing storage listed = _sites[site];
        key = listed.suspended ? address(0) : listed.key;
        (keyCount, firstHour) = (listed.keyCount, listed.firstHour);
        if (_hourNumber(hourStart) <= listed.lastChange) countChange = _countChanges[site][hourStart];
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
        Hardware storage machine = _machines[machineId];
        if (!Ids.isValid(machineId)) revert InvalidId(machineId);
        if (machine.site != 0) revert IdTaken(machineId);
        if (enrolment.gpus == 0 || enrolment.gpus > MAX_GPUS) {
            revert InvalidGpuCount(machineId, enrolment.gpus);
        }

        Listing storage listed = _sites[site];
        uint40 firstHour = _movedUp(enrolment.firstHour, listed.firstHour);
        machine.site = site;
        machine.model = enrolment.model;
        _services[site][machineId] = Service(enrolment.gpus, firstHour, NO_LAST_HOUR, Status.InService);
        _machineIds[site][listed.machineCount++] = machineId;
        _changeCount(site, firstHour, 1);
        emit MachineEnrolled(site, machineId, enrolment.gpus, firstHour, enrolment.model, enrolment.serials);
        _setMeterKey(machineId, enrolment.meterKey, firstHour);
    }

    function _setMeterKey(bytes32 machineId, address key, uint40 fromHour) private {
        if (key == address(0)) revert ZeroAddress();
        bytes32 site = _siteOf(machineId);
        fromHour = _movedUp(fromHour, _services[site][machineId].firstHour);

        // Only keys that are still to come are dropped, so every signed sample keeps its key.
        MeterKey[] storage keys = _machines[machineId].meterKeys;
        while (keys.length != 0 && keys[keys.length - 1].fromHour >= fromHour) keys.pop();
        keys.push(MeterKey(key, fromHour));
        ++_sites[site].revision;
        emit MeterKeySet(site, machineId, key, fromHour);
    }

    function _changeCount(bytes32 site, uint256 hourStart, int256 change) private {
        _countChanges[site][hourStart] += change;
        uint24 number = _hourNumber(hourStart);
        if (number > _sites[site].lastChange) _sites[site].lastChange = number;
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

    function _site(bytes32 site) private view returns (Listing storage listed) {
        listed = _sites[site];
        if (listed.firstHour == 0) revert UnknownSite(site);
    }

    function _siteOf(bytes32 machineId) private view returns (bytes32 site) {
        site = _machines[machineId].site;
        if (site == 0) revert UnknownMachine(machineId);
    }

    function _operatedSiteOf(bytes32 machineId) private view returns (bytes32 site) {
        site = _siteOf(machineId);
        if (msg.sender != _sites[site].operator) revert NotOperator(site, msg.sender);
    }

    /// @dev Hours from the year 3883 on share the last number.
    function _hourNumber(uint256 hourStart) private pure returns (uint24) {
        return uint24(Math.min(hourStart / 1 hours, type(uint24).max));
    }
}
