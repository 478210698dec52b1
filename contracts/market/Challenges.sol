// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {IAdmissions} from "../interfaces/IAdmissions.sol";
import {IChallenges} from "../interfaces/IChallenges.sol";
import {ILedger} from "../interfaces/ILedger.sol";
import {IMarket} from "../interfaces/IMarket.sol";
import {Record, Verdict} from "../interfaces/Types.sol";
import {Ids} from "../libraries/Ids.sol";
import {FINALITY} from "../libraries/Limits.sol";
import {MerkleTree} from "../libraries/MerkleTree.sol";
import {Records} from "../libraries/Records.sol";
import {MarketPart} from "./MarketPart.sol";

/// @title Sledger's challenges
/// @notice See `IChallenges`. It has no owner, holds no money, and cannot be upgraded.
contract Challenges is IChallenges, MarketPart {
    IAdmissions private immutable ADMISSIONS;

    /// @inheritdoc IChallenges
    mapping(bytes32 site => mapping(uint64 hourStart => bool)) public isSlashed;
    /// @dev By the day of a post that a bond was slashed for, when that post was made.
    mapping(bytes32 site => mapping(address provider => mapping(uint256 day => uint256 postedAt))) private
        _slashedPosts;

    constructor(IAdmissions admissions)
        MarketPart(IMarket(admissions.market()), ILedger(admissions.ledger()))
    {
        ADMISSIONS = admissions;
    }

    /// @inheritdoc IChallenges
    function challengeRecord(bytes32 site, uint64 hourStart, Leaf calldata leaf) external {
        ILedger.PostedHour memory hour = _holding(site, hourStart, leaf);
        if (_obeysRules(site, hourStart, leaf.record)) revert NoFault();
        _slash(site, hourStart, hour, Fault.BrokenRule);
    }

    /// @inheritdoc IChallenges
    function challengeDuplicate(bytes32 site, uint64 hourStart, Leaf calldata one, Leaf calldata other)
        external
    {
        ILedger.PostedHour memory hour = _holding(site, hourStart, one);
        _holding(site, hourStart, other);
        if (one.index == other.index || !_sameMachine(one.record, other.record)) revert NoFault();
        _slash(site, hourStart, hour, Fault.Duplicate);
    }

    /// @inheritdoc IChallenges
    function challengeChain(bytes32 site, uint64 hourStart, Leaf calldata leaf, Leaf calldata previous)
        external
    {
        ILedger.PostedHour memory hour = _holding(site, hourStart, leaf);
        ILedger.PostedHour memory before = _holding(site, hourStart - 1 hours, previous);
        // Another's key can post an hour that no honest record follows, such as one with two of a machine.
        bool excused = hour.voided || before.voided || hour.postedAt > before.postedAt + FINALITY
            || _answering(site, before) != _answering(site, hour);
        if (
            excused || !_sameMachine(leaf.record, previous.record)
                || leaf.record.prevHash == LEDGER.recordHash(previous.record)
        ) {
            revert NoFault();
        }
        _slash(site, hourStart, hour, Fault.BrokenChain);
    }

    function _slash(bytes32 site, uint64 hourStart, ILedger.PostedHour memory hour, Fault fault) private {
        uint64 deadline = hour.postedAt + uint64(FINALITY);
        if (block.timestamp > deadline) revert ChallengeTooLate(hourStart, deadline);
        if (isSlashed[site][hourStart]) revert AlreadySlashed(site, hourStart);
        address provider = _answering(site, hour);
        if (provider == address(0)) revert NothingToSlash(site);

        mapping(uint256 => uint256) storage slashed = _slashedPosts[site][provider];
        uint256 day = hour.postedAt / 1 days;
        for (uint256 near = day - 1; near <= day + 1; ++near) {
            if (slashed[near] + 1 days > hour.postedAt && slashed[near] < hour.postedAt + 1 days) {
                revert SlashedThatDay(site, uint64(slashed[near]));
            }
        }
        slashed[day] = hour.postedAt;
        isSlashed[site][hourStart] = true;
        emit Challenged(site, hourStart, msg.sender, fault);
        MARKET.slash(site, provider, msg.sender);
    }

    function _answering(bytes32 site, ILedger.PostedHour memory hour) private view returns (address) {
        return ADMISSIONS.answerFor(site, hour.key, hour.postedAt);
    }

    /// @dev An hour that is not posted has no leaves, so nothing is in it.
    function _holding(bytes32 site, uint64 hourStart, Leaf calldata leaf)
        private
        view
        returns (ILedger.PostedHour memory hour)
    {
        hour = LEDGER.getHour(site, hourStart);
        bytes32 leafHash = MerkleTree.leafHash(LEDGER.recordHash(leaf.record));
        if (!MerkleTree.includes(
                hour.summary.root, hour.summary.recordCount, leaf.index, leafHash, leaf.proof
            )) {
            revert NotInHour(site, hourStart);
        }
    }

    function _obeysRules(bytes32 site, uint64 hourStart, Record calldata record) private view returns (bool) {
        bytes32 machineId = Ids.pack(record.machineId);
        return Ids.pack(record.site) == site && record.hourStart == hourStart
            && Records.checkRules(record, REGISTRY.gpusInService(site, machineId, hourStart)) == Verdict.Valid
            && (record.prevHash == 0 || REGISTRY.gpusInService(site, machineId, hourStart - 1 hours) != 0);
    }

    function _sameMachine(Record calldata a, Record calldata b) private pure returns (bool) {
        return keccak256(bytes(a.machineId)) == keccak256(bytes(b.machineId));
    }
}
