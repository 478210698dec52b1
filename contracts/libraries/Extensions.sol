// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

/// @title What a booking's time is worth, when each extension has a rate of its own
/// @dev Times are seconds from the booking's start. Worth is a rate times seconds, for one GPU, so it is exact.
library Extensions {
    /// @param from When it begins.
    /// @param rate Its rate, after the discount.
    /// @param discount What its length took off the offer's rate.
    /// @param worthBefore The worth of all the time before it.
    struct Term {
        uint32 from;
        uint40 rate;
        uint40 discount;
        uint64 worthBefore;
    }

    /// @notice The booking's first term, and how many follow it in storage.
    struct Schedule {
        uint256 rate;
        uint256 extensions;
    }

    /// @notice The term that holds the second at `time`. The first term's discount is not known here.
    function termAt(Term[255] storage terms, Schedule memory schedule, uint256 time)
        internal
        view
        returns (Term memory term)
    {
        (uint256 low, uint256 high) = (0, schedule.extensions);
        while (low < high) {
            uint256 middle = (low + high) / 2;
            if (terms[middle].from > time) high = middle;
            else low = middle + 1;
        }
        if (low == 0) term.rate = uint40(schedule.rate);
        else term = terms[low - 1];
    }

    /// @notice The worth of the booking's first `time` seconds.
    function worth(Term[255] storage terms, Schedule memory schedule, uint256 time)
        internal
        view
        returns (uint256)
    {
        if (schedule.extensions == 0) return schedule.rate * time;
        Term memory term = termAt(terms, schedule, time);
        return term.worthBefore + term.rate * (time - term.from);
    }

    /// @notice Adds a term that begins at `from`, which is where the last one ends.
    function add(
        Term[255] storage terms,
        Schedule memory schedule,
        uint256 from,
        uint64 rate,
        uint64 discount
    ) internal {
        uint64 before = uint64(worth(terms, schedule, from));
        terms[schedule.extensions++] = Term(uint32(from), uint40(rate), uint40(discount), before);
    }
}
