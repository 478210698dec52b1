// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {Ownable2Step} from "@openzeppelin/contracts/access/Ownable2Step.sol";
import {ILedger} from "../../contracts/interfaces/ILedger.sol";
import {IRegistry} from "../../contracts/interfaces/IRegistry.sol";
import {deploy} from "./Deploy.sol";
import {VM} from "./Vm.sol";

/// @dev Plays every role at two sites, and notes what it saw. Calls that the contracts may refuse go through
/// `_attempt`, so that it is their guards that keep the invariants and not this contract's.
contract LedgerHandler {
    struct Post {
        bytes32 site;
        uint64 hourStart;
        bytes32 fingerprint;
        bool seenFinal;
        bool seenVoid;
    }

    struct Batch {
        bytes32 site;
        uint32 number;
        bytes32 fingerprint;
        bool seenFinal;
        bool seenVoid;
    }

    struct MeterNote {
        bytes32 machineId;
        uint256 hourStart;
        address key;
    }

    IRegistry public immutable REGISTRY;
    ILedger public immutable LEDGER;

    bytes32[2] public sites = [bytes32("IAD-4"), bytes32("FRA-1")];
    mapping(bytes32 site => uint64) public nextHour;
    mapping(bytes32 site => uint32) public batchCount;
    mapping(address account => bool) public everOwnerOrOperator;
    bool public outOfOrderAccepted;
    bool public wrongCountAccepted;
    bool public wrongBatchAccepted;
    bool public honestPostRefused;

    mapping(bytes32 site => address) private _postingKey;
    mapping(bytes32 site => address) private _currentKey;
    address[] private _accounts;
    bytes32[] private _machineIds;
    Post[] private _posts;
    Batch[] private _batches;
    MeterNote[] private _meterNotes;

    /// @dev Notes which hours and batches are final or void before each step, since no step may undo either.
    modifier step() {
        for (uint256 i; i < _posts.length; ++i) {
            Post storage post = _posts[i];
            if (!post.seenFinal) post.seenFinal = LEDGER.isFinal(post.site, post.hourStart);
            if (!post.seenVoid) post.seenVoid = LEDGER.getHour(post.site, post.hourStart).voided;
        }
        for (uint256 i; i < _batches.length; ++i) {
            Batch storage batch = _batches[i];
            if (!batch.seenFinal) batch.seenFinal = LEDGER.isBatchFinal(batch.site, batch.number);
            if (!batch.seenVoid) batch.seenVoid = LEDGER.getBatch(batch.site, batch.number).voided;
        }
        _;
    }

    constructor() {
        address governance = _newAccount();
        everOwnerOrOperator[governance] = true;
        REGISTRY = IRegistry(deploy("Registry", abi.encode(governance)));
        LEDGER = ILedger(deploy("Ledger", abi.encode(REGISTRY)));
        for (uint256 i; i < sites.length; ++i) {
            address operator = _newAccount();
            everOwnerOrOperator[operator] = true;
            VM.prank(governance);
            REGISTRY.addSite(sites[i], _nearbyHour(6 * i), operator, address(0));
            nextHour[sites[i]] = REGISTRY.getSite(sites[i]).firstHour;
            _rotate(sites[i], _newAccount());
        }
    }

    // Machines

    function enrol(uint256 site, uint256 hour) external step {
        IRegistry.Enrolment[] memory batch = new IRegistry.Enrolment[](1);
        batch[0].machineId = bytes32(bytes(VM.toString(_machineIds.length)));
        batch[0].gpus = 8;
        batch[0].firstHour = _nearbyHour(hour);
        batch[0].meterKey = address(1);
        _machineIds.push(batch[0].machineId);
        VM.prank(_ownership().owner());
        REGISTRY.enrolMachines(sites[site % 2], batch);
    }

    function retire(uint256 machine, uint256 hour) external step {
        if (_machineIds.length == 0) return;
        bytes32 machineId = _machineIds[machine % _machineIds.length];
        _govern(abi.encodeCall(REGISTRY.retireMachine, (machineId, _nearbyHour(hour))));
    }

    function setMeterKey(uint256 machine, uint256 hour, address key) external step {
        if (_machineIds.length == 0) return;
        bytes32 machineId = _machineIds[machine % _machineIds.length];
        for (uint256 begun = _thisHour() - 1 hours; begun <= _thisHour(); begun += 1 hours) {
            _meterNotes.push(MeterNote(machineId, begun, meterKeyAt(machineId, begun)));
        }
        _govern(abi.encodeCall(REGISTRY.setMeterKey, (machineId, key, _nearbyHour(hour))));
    }

    // Keys and roles

    function rotate(uint256 site, uint256 account) external step {
        _rotate(sites[site % 2], _anyAccount(account));
    }

    function nameKey(uint256 site, uint256 account) external step {
        _govern(abi.encodeCall(REGISTRY.nameKey, (sites[site % 2], _anyAccount(account))));
    }

    function acceptKey(uint256 site) external step {
        _accept(sites[site % 2]);
    }

    function suspendOrResume(uint256 siteSeed) external step {
        bytes32 site = sites[siteSeed % 2];
        if (_govern(abi.encodeCall(REGISTRY.resumeKey, (site, _currentKey[site])))) {
            _postingKey[site] = _currentKey[site];
        } else if (_attempt(REGISTRY.getSite(site).operator, abi.encodeCall(REGISTRY.suspendKey, (site)))) {
            _postingKey[site] = address(0);
        }
    }

    function revoke(uint256 siteSeed, uint256 index, uint256 age) external step {
        bytes32 site = sites[siteSeed % 2];
        address key = REGISTRY.getKey(site, uint32(index % REGISTRY.getSite(site).keyCount)).key;
        uint40 since = age % 2 == 0 ? 0 : _nearbyHour(age / 2);
        if (_govern(abi.encodeCall(REGISTRY.revokeKey, (key, since))) && key == _currentKey[site]) {
            _currentKey[site] = _postingKey[site] = address(0);
        }
    }

    function giveRole(uint256 role, uint256 accountSeed) external step {
        address account = _anyAccount(accountSeed);
        bool given = role % 3 < 2
            ? _govern(abi.encodeCall(REGISTRY.setOperator, (sites[role % 3], account)))
            : _govern(abi.encodeCall(_ownership().transferOwnership, (account)))
                && _attempt(account, abi.encodeCall(_ownership().acceptOwnership, ()));
        if (given) everOwnerOrOperator[account] = true;
    }

    // Time

    function warp(uint256 time) external step {
        VM.warp(time % 2 == 0 ? _thisHour() + 1 hours : block.timestamp + time % 3 hours);
    }

    /// @dev Lands on the last second before the oldest open post is final, or on the first after.
    function warpToFinality(uint256 past) external step {
        for (uint256 i; i < _posts.length; ++i) {
            uint256 edge = LEDGER.getHour(_posts[i].site, _posts[i].hourStart).postedAt + 7 days + past % 2;
            if (edge > block.timestamp) return VM.warp(edge);
        }
    }

    // Posts

    function postBacklog(uint256 siteSeed) external step {
        bytes32 site = sites[siteSeed % 2];
        uint64 start = nextHour[site];
        if (_postingKey[site] == address(0) || start >= _thisHour()) return;

        ILedger.Summary[] memory summaries = new ILedger.Summary[]((_thisHour() - start) / 1 hours);
        for (uint64 i; i < summaries.length; ++i) {
            summaries[i] = _summary(machinesInService(site, start + i * 1 hours));
        }
        VM.prank(_postingKey[site]);
        try LEDGER.postHours(site, start, summaries) {
            nextHour[site] = _thisHour();
            // Noting every hour of a week's backlog would slow each later step.
            _notePost(site, start);
            if (summaries.length > 1) _notePost(site, _thisHour() - 1 hours);
        } catch {
            honestPostRefused = true;
        }
    }

    function postWrongly(uint256 siteSeed, uint256 fault) external step {
        bytes32 site = sites[siteSeed % 2];
        uint64 next = nextHour[site];
        uint64[4] memory wrongHours = [next - 1 hours, next - 1, next + 1, next + 1 hours];
        uint64 hourStart = wrongHours[fault % 4];
        if (_tryPost(site, hourStart, machinesInService(site, hourStart))) outOfOrderAccepted = true;
        if (_tryPost(site, next, machinesInService(site, next) ^ (1 + fault % 3))) wrongCountAccepted = true;
    }

    /// @dev First in each way that must be refused, and then rightly.
    function postBatch(uint256 siteSeed, uint256 seed) external step {
        bytes32 site = sites[siteSeed % 2];
        uint32 next = batchCount[site] + 1;
        address key = _postingKey[site];
        address other = REGISTRY.getKey(site, uint32(seed % REGISTRY.getSite(site).keyCount)).key;
        if (other != key && _tryBatch(other, site, next, 1)) wrongBatchAccepted = true;
        if (key == address(0)) return;
        if (
            _tryBatch(key, site, uint32(seed % next), 1) || _tryBatch(key, site, next + 1, 1)
                || _tryBatch(key, site, next, 0)
        ) wrongBatchAccepted = true;

        if (_tryBatch(key, site, next, 1 + seed % 10_000)) {
            batchCount[site] = next;
            _batches.push(Batch(site, next, batchFingerprint(site, next), false, false));
        } else {
            honestPostRefused = true;
        }
    }

    // What the invariants read

    function batches() external view returns (Batch[] memory) {
        return _batches;
    }

    function posts() external view returns (Post[] memory) {
        return _posts;
    }

    function meterNotes() external view returns (MeterNote[] memory) {
        return _meterNotes;
    }

    /// @dev Counts one by one, where the Ledger keeps a running sum.
    function machinesInService(bytes32 site, uint64 hourStart) public view returns (uint256 count) {
        for (uint256 i; i < _machineIds.length; ++i) {
            if (REGISTRY.gpusInService(site, _machineIds[i], hourStart) != 0) ++count;
        }
    }

    function meterKeyAt(bytes32 machineId, uint256 hourStart) public view returns (address key) {
        IRegistry.MeterKey[] memory keys = REGISTRY.getMachine(machineId).meterKeys;
        for (uint256 i; i < keys.length; ++i) {
            if (keys[i].fromHour <= hourStart) key = keys[i].key;
        }
    }

    /// @dev Everything about a posted hour but whether it is void.
    function fingerprint(bytes32 site, uint64 hourStart) public view returns (bytes32) {
        return _fingerprint(LEDGER.getHour(site, hourStart));
    }

    function batchFingerprint(bytes32 site, uint32 number) public view returns (bytes32) {
        return _fingerprint(LEDGER.getBatch(site, number));
    }

    // Internals

    function _ownership() private view returns (Ownable2Step) {
        return Ownable2Step(address(REGISTRY));
    }

    function _fingerprint(ILedger.PostedHour memory post) private pure returns (bytes32) {
        return keccak256(abi.encode(post.summary, post.postedAt, post.key, post.late));
    }

    function _rotate(bytes32 site, address key) private {
        if (_govern(abi.encodeCall(REGISTRY.nameKey, (site, key)))) _accept(site);
    }

    function _accept(bytes32 site) private {
        address key = REGISTRY.getSite(site).nextKey;
        if (key != address(0) && _attempt(key, abi.encodeCall(REGISTRY.acceptKey, (site)))) {
            _currentKey[site] = _postingKey[site] = key;
        }
    }

    function _tryPost(bytes32 site, uint64 hourStart, uint256 count) private returns (bool posted) {
        if (_postingKey[site] == address(0)) return false;
        VM.prank(_postingKey[site]);
        (posted,) = address(LEDGER).call(abi.encodeCall(LEDGER.postHour, (site, hourStart, _summary(count))));
    }

    function _tryBatch(address key, bytes32 site, uint32 number, uint256 count)
        private
        returns (bool posted)
    {
        VM.prank(key);
        (posted,) =
            address(LEDGER).call(abi.encodeCall(LEDGER.postSupplements, (site, number, _summary(count))));
    }

    function _notePost(bytes32 site, uint64 hourStart) private {
        _posts.push(Post(site, hourStart, fingerprint(site, hourStart), false, false));
    }

    function _govern(bytes memory data) private returns (bool) {
        return _attempt(_ownership().owner(), data);
    }

    function _attempt(address caller, bytes memory data) private returns (bool done) {
        VM.prank(caller);
        (done,) = address(REGISTRY).call(data);
    }

    /// @dev Half of the time one of the latest few, which is likely to hold a role or be named for one.
    function _anyAccount(uint256 seed) private returns (address) {
        if (seed % 2 == 0) return _newAccount();
        return _accounts[_accounts.length - 1 - seed / 2 % 5];
    }

    function _newAccount() private returns (address account) {
        account = address(uint160(0x10000 + _accounts.length));
        _accounts.push(account);
    }

    function _summary(uint256 count) private view returns (ILedger.Summary memory summary) {
        summary.root = keccak256(abi.encode(_posts.length, count));
        summary.recordCount = uint24(count);
    }

    /// @dev From three hours ago to four hours ahead.
    function _nearbyHour(uint256 seed) private view returns (uint40) {
        return uint40(_thisHour() - 3 hours + seed % 8 * 1 hours);
    }

    function _thisHour() private view returns (uint64) {
        return uint64(block.timestamp / 1 hours * 1 hours);
    }
}
