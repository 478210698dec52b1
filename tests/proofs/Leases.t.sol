// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {LeaseTime} from "../../contracts/libraries/LeaseTime.sol";
import {BPS} from "../../contracts/libraries/Limits.sol";
import {Records} from "../../contracts/libraries/Records.sol";
import {Proof, VM} from "./Proof.sol";

/// @dev These libraries can revert only by a panic, which is a counterexample, so they are called directly.
contract LeaseProofs is Proof {
    function check_T1_partIsTheLeasesSecondsInTheHour(uint40 start, uint40 end, uint64 hour, uint256 second)
        external
        view
        proof
    {
        (uint256 from, uint256 to) = LeaseTime.partIn(start, end, hour);
        assert(from <= to && to - from <= 3600);
        bool inBoth = start <= second && second < end && hour <= second && second < uint256(hour) + 3600;
        assert(inBoth == (from <= second && second < to));
    }

    /// @dev The step of an induction over the hours: each adds just the lease's seconds that pass in it.
    function check_T2_partsAddUpToTheLease(uint40 start, uint40 end, uint64 hour) external view proof {
        VM.assume(start <= end);
        (uint256 from, uint256 to) = LeaseTime.partIn(start, end, hour);
        assert(_elapsed(start, end, hour) + (to - from) == _elapsed(start, end, uint256(hour) + 3600));
    }

    /// @dev `first` and `past` number the first minute at or after `from` and `to`. Inequalities fix
    /// them, so the count of instants owes nothing to the library's rounding.
    function check_T3_confirmedIsTheFormula(
        uint64 from,
        uint64 to,
        uint16 gpuMinutes,
        uint8 gpus,
        uint64 first,
        uint64 past
    ) external view proof {
        VM.assume(from <= to);
        VM.assume(gpuMinutes != 0);
        VM.assume(gpus != 0);
        int256 expected;
        // Nothing here has more than 72 bits.
        unchecked {
            _assumeWithinAMinute(60 * uint256(first), from);
            _assumeWithinAMinute(60 * uint256(past), to);
            uint256 seen = gpuMinutes / uint256(gpus);
            int256 instants = _signed(past) - _signed(first);
            expected = _positive(_signed(to) - _signed(from) - 60 * _positive(instants - _signed(seen)));
        }
        assert(LeaseTime.confirmed(from, to, gpuMinutes, gpus) == uint256(expected));
    }

    function check_T4_confirmedIsAtMostTheSeconds(uint64 from, uint64 to, uint16 gpuMinutes, uint8 gpus)
        external
        view
        proof
    {
        VM.assume(from <= to);
        VM.assume(gpus != 0);
        assert(LeaseTime.confirmed(from, to, gpuMinutes, gpus) <= to - from);
    }

    function check_T5_emptyTallyConfirmsNothing(uint256 from, uint256 to, uint256 gpus) external view proof {
        assert(LeaseTime.confirmed(from, to, 0, gpus) == 0);
    }

    /// @dev A part that starts within a minute has up to 59 seconds before its first sample.
    function check_T6_confirmedIsAtMostWhatWasSeen(uint40 from, uint40 to, uint16 gpuMinutes, uint8 gpus)
        external
        view
        proof
    {
        VM.assume(from <= to);
        VM.assume(gpus != 0);
        uint256 confirmed = LeaseTime.confirmed(from, to, gpuMinutes, gpus);
        assert(confirmed <= 60 * (gpuMinutes / uint256(gpus)) + (60 - from % 60) % 60);
    }

    function check_T7_aFullTallyConfirmsThePartAndNoMore(
        uint40 from,
        uint40 to,
        uint16 gpuMinutes,
        uint8 gpus
    ) external view proof {
        VM.assume(from <= to);
        VM.assume(gpus != 0);
        VM.assume(gpuMinutes != 0);
        VM.assume(gpuMinutes >= LeaseTime.instants(from, to) * gpus);
        assert(LeaseTime.confirmed(from, to, gpuMinutes, gpus) == to - from);
    }

    function check_C1_chargeIsTheFloor(uint64 gpuSeconds, uint64 rate) external view proof {
        uint256 charge = Records.chargeDown(gpuSeconds, rate);
        unchecked {
            uint256 exact = uint256(gpuSeconds) * rate;
            assert(charge <= exact && 3600 * charge <= exact && exact < 3600 * (charge + 1));
        }
    }

    function check_C2_chargeIsMonotonic(uint64 fewer, uint64 more, uint64 rate) external view proof {
        VM.assume(fewer <= more);
        assert(Records.chargeDown(fewer, rate) <= Records.chargeDown(more, rate));
    }

    function check_C3_chargeIsAtMostTheEscrow(uint24 runtime, uint24 duration, uint8 gpus, uint64 rate)
        external
        view
        proof
    {
        VM.assume(runtime <= duration);
        uint256 escrow = Records.chargeDown(uint256(duration) * gpus, rate);
        assert(Records.chargeDown(uint256(runtime) * gpus, rate) <= escrow);
    }

    /// @dev The fee as `Leases._feeDown` writes it. C4 runs the Leases themselves, on fewer inputs.
    function check_C5_feeIsAtMostTheCharge(uint48 charged, uint16 feeBps) external view proof {
        VM.assume(feeBps <= 10_000);
        assert(uint256(charged) * feeBps / BPS <= charged);
    }

    function _elapsed(uint256 start, uint256 end, uint256 time) private pure returns (uint256) {
        if (time <= start) return 0;
        return time < end ? time - start : end - start;
    }

    function _assumeWithinAMinute(uint256 value, uint256 low) private pure {
        VM.assume(low <= value);
        VM.assume(value < low + 60);
    }

    function _signed(uint256 value) private pure returns (int256) {
        return int256(value);
    }

    function _positive(int256 value) private pure returns (int256) {
        return value > 0 ? value : int256(0);
    }
}
