// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {IMarketPart} from "./IMarketPart.sol";
import {Record} from "./Types.sol";

/// @title Challenges: proofs that a posted hour is faulty
/// @notice Anyone may send one within seven days of the post. It slashes the bond that vouched for the posting key,
/// but never for two posts that were made less than a day apart. It credits a share to the caller in the vault,
/// and whoever copies a pending challenge can take that share.
/// @dev No signature is needed: the site's key committed to every leaf when it posted the root.
interface IChallenges is IMarketPart {
    /// @notice A record, with its place in an hour's tree.
    struct Leaf {
        Record record;
        uint32 index;
        bytes32[] proof;
    }

    enum Fault {
        BrokenRule,
        Duplicate,
        BrokenChain
    }

    /// @notice `challenger` proved a fault in the hour.
    event Challenged(bytes32 indexed site, uint64 indexed hourStart, address indexed challenger, Fault fault);

    /// @notice The hour is not posted, or the proof does not lead from the record to its root.
    error NotInHour(bytes32 site, uint64 hourStart);
    /// @notice The records are in their trees, and do not show this fault.
    error NoFault();
    /// @notice The hour was posted over seven days ago.
    error ChallengeTooLate(uint64 hourStart, uint64 deadline);
    /// @notice The hour has been slashed for.
    error AlreadySlashed(bytes32 site, uint64 hourStart);
    /// @notice The bond has been slashed for a post that was made within a day of this one.
    error SlashedThatDay(bytes32 site, uint64 postedAt);
    /// @notice No bond answers for the key that posted the hour, or it is empty.
    error NothingToSlash(bytes32 site);

    /// @notice Proves that the hour holds a record that breaks a rule of `ILedger.checkRecord`, is of another
    /// site or hour, or has a `prevHash` in its machine's first hour. The hour may be void.
    function challengeRecord(bytes32 site, uint64 hourStart, Leaf calldata leaf) external;

    /// @notice Proves that the hour holds records of one machine in two places. The hour may be void.
    function challengeDuplicate(bytes32 site, uint64 hourStart, Leaf calldata one, Leaf calldata other)
        external;

    /// @notice Proves that `leaf`'s `prevHash` is not the hash of `previous`, its machine's record in the hour
    /// before. Neither hour may be void, and one bond must answer for both.
    /// @dev It is no fault if the hour before was already final when this one was posted. A custodian that has
    /// lost that bundle must be able to go on.
    function challengeChain(bytes32 site, uint64 hourStart, Leaf calldata leaf, Leaf calldata previous)
        external;

    /// @notice Whether the hour has been slashed for.
    function isSlashed(bytes32 site, uint64 hourStart) external view returns (bool);
}
