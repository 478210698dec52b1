// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {IRentals} from "../../contracts/interfaces/IRentals.sol";
import {Extensions} from "../../contracts/libraries/Extensions.sol";
import {Verdicts} from "../../contracts/libraries/Verdicts.sol";
import {Proof, VM} from "./Proof.sol";

/// @custom:halmos --loop 16
contract ExtensionProofs is Proof {
    using Extensions for Extensions.Term[255];

    Extensions.Term[255] private _terms;

    /// @dev After each of three extensions. The last term has no end.
    function check_E1_worthIsEachSecondAtItsTermsRate(
        uint24[3] memory lengths,
        uint40[4] memory rates,
        uint24 time
    ) external proof {
        Extensions.Schedule memory schedule = Extensions.Schedule(rates[0] % 2 ** 34, 0);
        uint256 expected = schedule.rate * time;
        assert(_terms.worth(schedule, time) == expected);
        uint256 from;
        // Nothing here has more than 61 bits.
        unchecked {
            for (uint256 i; i < 3; ++i) {
                VM.assume(lengths[i] != 0);
                from += lengths[i];
                (uint64 former, uint64 rate) = (rates[i] % 2 ** 34, rates[i + 1] % 2 ** 34);
                _terms.add(schedule, from, rate, 0);
                if (time >= from) expected = expected - former * (time - from) + rate * (time - from);
                assert(_terms.worth(schedule, time) == expected);
            }
        }
    }
}

/// @custom:halmos --storage-layout generic
contract VerdictProofs is Proof {
    using Verdicts for uint256[512];

    uint256[512] private _words;

    function check_V1_setChangesOnlyThatEpoch(
        uint16 number,
        uint16 other,
        uint8 verdict,
        uint256 itsWord,
        uint256 othersWord
    ) external proof {
        VM.assume(uint8(IRentals.Epoch.Settled) <= verdict && verdict <= uint8(IRentals.Epoch.Closed));
        VM.assume(number != other);
        (_words[other / 128], _words[number / 128]) = (othersWord, itsWord);
        VM.assume(_words.get(number) == IRentals.Epoch.Pending);
        IRentals.Epoch before = _words.get(other);

        _words.set(number, IRentals.Epoch(verdict));

        assert(_words.get(number) == IRentals.Epoch(verdict));
        assert(_words.get(other) == before);
    }
}
