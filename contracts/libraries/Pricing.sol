// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

import {IMarket} from "../interfaces/IMarket.sol";
import {BPS, MAX_RATE} from "./Limits.sol";

/// @title A rate that follows utilisation, as EIP-1559's base fee follows gas
/// @notice At each top of the hour, the signal moves a quarter of the way to that hour's utilisation. The rate
/// then moves by up to one step, in proportion to how far the signal is from the target.
library Pricing {
    uint256 private constant FULL = 1e18;
    // Below this, a step could round to nothing.
    uint256 private constant MIN_RATE = 1000;
    uint256 private constant MAX_DISCOUNT = 9000;
    // A longer time without a booking or an ending counts as this long.
    uint256 private constant MAX_STEPS = 168;

    function isValid(IMarket.Policy memory policy) internal pure returns (bool) {
        return MIN_RATE <= policy.floor && policy.floor <= policy.ceiling && policy.ceiling <= MAX_RATE
            && policy.targetPercent != 0 && policy.targetPercent < 100
            && policy.dayDiscountBps <= policy.weekDiscountBps && policy.weekDiscountBps <= MAX_DISCOUNT;
    }

    /// @notice Brings `price` up to `time`. Its `inUse` must have held since its `updatedAt`.
    function advance(IMarket.Price memory price, IMarket.Policy storage policy, uint256 stepBps, uint256 time)
        internal
        view
    {
        (uint256 inUse, uint256 since) = (price.inUse, price.updatedAt);
        // GPUs are counted in 32 bits, and `time` is never before `since`.
        unchecked {
            uint256 steps = time / 1 hours - since / 1 hours;
            if (steps != 0 && policy.floor != policy.ceiling && policy.capacity != 0) {
                _steps(price, policy, stepBps, 1, price.gpuSeconds + inUse * (1 hours - since % 1 hours));
                if (steps > 1) {
                    _steps(price, policy, stepBps, Math.min(steps, MAX_STEPS) - 1, inUse * 1 hours);
                }
            }
            price.gpuSeconds =
                uint48(steps == 0 ? price.gpuSeconds + inUse * (time - since) : inUse * (time % 1 hours));
        }
        price.updatedAt = uint40(time);
    }

    function target(uint8 percent) internal pure returns (uint64) {
        return uint64(FULL / 100 * percent);
    }

    function bounded(IMarket.Policy memory policy, uint256 rate) internal pure returns (uint64) {
        return uint64(Math.min(Math.max(rate, policy.floor), policy.ceiling));
    }

    /// @notice The rate for a term of so many hours.
    function discountedDown(IMarket.Policy memory policy, uint256 rate, uint256 epochs)
        internal
        pure
        returns (uint64)
    {
        uint256 discount = epochs >= 168 ? policy.weekDiscountBps : epochs >= 24 ? policy.dayDiscountBps : 0;
        return uint64(rate * (BPS - discount) / BPS);
    }

    /// @dev For `count` hours, each with this use.
    function _steps(
        IMarket.Price memory price,
        IMarket.Policy storage policy,
        uint256 stepBps,
        uint256 count,
        uint256 gpuSeconds
    ) private view {
        (uint256 rate, uint256 signal, uint256 goal) =
            (price.rate, price.signal, target(policy.targetPercent));
        (uint256 floor, uint256 ceiling) = (policy.floor, policy.ceiling);
        // Each factor has at most 64 bits, and a step is at most the whole rate.
        unchecked {
            uint256 utilisation = Math.min(FULL, FULL * gpuSeconds / (uint256(policy.capacity) * 1 hours));
            bool canMove = true;
            for (; count != 0 && canMove; --count) {
                signal = (3 * signal + utilisation) / 4;
                if (signal > goal) rate += rate * stepBps * (signal - goal) / (BPS * (FULL - goal));
                else rate -= rate * stepBps * (goal - signal) / (BPS * goal);
                // At a bound that the signal goes on pressing against, the rate stays.
                if (rate >= ceiling) (rate, canMove) = (ceiling, signal < goal || utilisation < goal);
                else if (rate <= floor) (rate, canMove) = (floor, signal > goal || utilisation > goal);
            }
            for (; count != 0; --count) {
                signal = (3 * signal + utilisation) / 4;
            }
        }
        (price.rate, price.signal) = (uint64(rate), uint64(signal));
    }
}
