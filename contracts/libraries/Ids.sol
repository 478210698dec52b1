// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

/// @title Site and machine ids: up to 32 ASCII characters, left-aligned in one word
library Ids {
    /// @notice Packs an id as a record spells it. Gives zero, which names nothing, if it does not fit.
    /// @dev A trailing NUL would pack like the id without it, and give one machine two spellings.
    function pack(string calldata id) internal pure returns (bytes32) {
        bytes calldata text = bytes(id);
        if (text.length == 0 || text.length > 32 || text[text.length - 1] == 0) return 0;
        return bytes32(text);
    }

    /// @notice Whether `id` matches `[A-Za-z0-9][A-Za-z0-9._-]{0,31}`, with only zeros after it.
    function isValid(bytes32 id) internal pure returns (bool) {
        if (!_isAlphanumeric(id[0])) return false;
        for (bytes32 rest = id << 8; rest != 0; rest <<= 8) {
            bytes1 char = rest[0];
            if (!_isAlphanumeric(char) && char != "." && char != "_" && char != "-") return false;
        }
        return true;
    }

    function _isAlphanumeric(bytes1 char) private pure returns (bool) {
        return (char >= "0" && char <= "9") || (char >= "A" && char <= "Z") || (char >= "a" && char <= "z");
    }
}
