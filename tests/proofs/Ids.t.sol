// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {Ids} from "../../contracts/libraries/Ids.sol";
import {Proof, VM} from "./Proof.sol";

contract IdsSubject {
    function pack(string calldata id) external pure returns (bytes32) {
        return Ids.pack(id);
    }
}

contract IdProofs is Proof {
    uint256 private constant MAX_LENGTH = 34;
    address private immutable SUBJECT = address(new IdsSubject());

    /// @dev An accepted id is its word up to the last byte that is not zero, so no two ids share a word.
    /// The bytes of `text` past `length` stay in the call, as padding that a caller has dirtied.
    /// @custom:halmos --loop 35
    function check_I1_packIsOneToOne(bytes32[2] memory text, uint256 anyLength) external view proof {
        VM.assume(anyLength <= MAX_LENGTH);
        uint256 length;
        while (length < anyLength) ++length;
        bytes32 word =
            bytes32(_call(SUBJECT, abi.encodeWithSelector(IdsSubject.pack.selector, 32, length, text)));

        if (length == 0 || length > 32 || text[0][length - 1] == 0) {
            assert(word == 0);
        } else {
            uint256 spare = 8 * (32 - length);
            assert(word == (text[0] >> spare) << spare);
        }
    }
}
