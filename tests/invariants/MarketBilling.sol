// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {MarketModel} from "./MarketModel.sol";

/// @dev The part of the model that works out what a booking owes.
abstract contract MarketBilling is MarketModel {
    /// @dev Records what governance has done to the booking, as `claim` and `settle` do first.
    function _takeEndings(Deal storage deal) internal {
        uint256 until = _signsUntil(deal);
        if (until <= block.timestamp && _endBy(deal, until)) {
            bool retired = until == retiresAt[deal.machine];
            _note(retired ? bytes32("endings by retirement") : bytes32("endings by a new meter key"));
        }
        Stake storage stake = stakes[deal.provider];
        if (stake.until == 0 && deal.provider != operators[deal.machine / 2]) _takeEviction(deal.provider);
        if (stake.until == 0) return;
        deal.excused = true;
        if (_endBy(deal, stake.until)) _note("endings by eviction");
    }

    /// @dev It does not ask whether the booking is open: one that has closed must have no such hour left.
    function _takeHour(Deal storage deal, uint256 hour, uint256 gpuMinutes) internal {
        (uint256 from, uint256 to) = _part(deal, hour);
        if (_tops(from, to) == 0) return;
        if (_isOverdue(hour)) return _note("hours proved too late");
        uint256 bit = _bit(deal, hour);
        if (deal.judged & bit != 0) return _note("hours proved twice");
        if (deal.judged > bit) _note("hours proved out of order");
        _judge(deal, hour, gpuMinutes);
        if (deal.missed & bit == 0) return;
        _note(to - from < 1 hours ? bytes32("part hours missed") : bytes32("rental hours under the SLA"));
    }

    function _takeCancel(Deal storage deal) internal {
        (uint256 leavesAt, uint256 formerEnd) = (_leavesAt(deal), deal.end);
        if (_isFailing(deal)) _note("cancels without notice");
        if (deal.cancelledAt == 0) deal.cancelledAt = block.timestamp;
        (deal.end, deal.endedBy) = (leavesAt, Ender.Renter);
        _note("cancels");
        if (deal.missed != 0 || leavesAt <= deal.start) return;

        Term[] storage bought = terms[deal.id];
        (uint256 i, uint256 used) = (0, leavesAt - deal.start);
        while (used >= bought[i].length) used -= bought[i++].length;
        uint256 cutOff = _price(deal, deal.start, formerEnd) - _price(deal, deal.start, leavesAt);
        deal.heldDiscount = _min(cutOff, bought[i].discount * used * deal.gpus / 1 hours);
    }

    function _takeProvidersEnding(Deal storage deal) internal {
        uint256 from = _max(block.timestamp, deal.start);
        uint256 to = _min(deal.end, from + deal.notice);
        if (!_endBy(deal, block.timestamp)) return;
        deal.endedBy = Ender.Provider;
        deal.penaltyDue += (_price(deal, deal.start, to) - _price(deal, deal.start, from)) / 10;
        _note("rentals ended by the provider");
    }

    /// @dev Times out, pays, releases and closes. It follows every call that the booking's rule has taken.
    function _reckon(Deal storage deal) internal {
        bool staysOpen = block.timestamp < deal.end;
        if (deal.start != 0) {
            uint256 undecided = _timeOut(deal);
            staysOpen = undecided != 0;
            deal.locked = deal.isLease
                ? (deal.confirmed + undecided) * deal.gpus / 1 hours - deal.earned
                : undecided * deal.gpus / 1 hours + deal.heldDiscount;
        }
        uint256 owed = deal.earned + (staysOpen ? 0 : _close(deal));
        uint256 fee = deal.isLease ? owed / 10 - deal.paid / 10 : 0;
        worth[deal.renter] -= owed - deal.paid;
        worth[deal.provider] += owed - deal.paid - fee;
        worth[TREASURY] += fee;
        deal.paid = owed;
        if (deal.penaltyDue == 0) return;

        uint256 penalty = _min(deal.penaltyDue, stakes[deal.provider].leaving + _freeBond(deal.provider));
        _note("penalties");
        _debitBond(deal.provider, penalty);
        worth[deal.renter] += penalty;
        deal.penaltyDue = 0;
    }

    /// @dev When a rental would end if its renter cancelled now.
    function _leavesAt(Deal storage deal) internal view returns (uint256) {
        return block.timestamp + (_isFailing(deal) ? 0 : deal.notice);
    }

    /// @dev The three latest hours to be judged were missed in a row, and the last is one of the two just ended.
    function _isFailing(Deal storage deal) internal view returns (bool) {
        uint256 count;
        while (deal.judged >> count != 0) ++count;
        return
            count >= 3 && deal.missed >> (count - 3) == 7
                && block.timestamp < deal.start + (count + 2) * 1 hours;
    }

    function _price(Deal storage deal, uint256 from, uint256 to) internal view returns (uint256) {
        return _rateSeconds(deal, from, to) * deal.gpus / 1 hours;
    }

    /// @dev The booking's part of an hour. `from` equals `to` if it has none.
    function _part(Deal storage deal, uint256 hour) internal view returns (uint256 from, uint256 to) {
        from = _max(deal.start, hour);
        to = deal.start == 0 ? from : _max(from, _min(deal.end, hour + 1 hours));
    }

    /// @dev How many samples a meter takes in that time.
    function _tops(uint256 from, uint256 to) internal pure returns (uint256) {
        return (to - 1) / 60 - (from - 1) / 60;
    }

    function _judge(Deal storage deal, uint256 hour, uint256 gpuMinutes) private {
        (uint256 from, uint256 to) = _part(deal, hour);
        deal.judged |= _bit(deal, hour);
        uint256 lacking = _tops(from, to) - _min(_tops(from, to), gpuMinutes / deal.gpus);
        uint256 seen = gpuMinutes == 0 ? 0 : to - from - _min(to - from, 60 * lacking);
        if (deal.isLease) {
            deal.confirmed += _rateSeconds(deal, from, to) * seen / (to - from);
            deal.earned = deal.confirmed * deal.gpus / 1 hours;
            if (seen != 0) _note("lease hours paid");
        } else if (lacking > 3 && (to - from == 1 hours || deal.endedBy == Ender.Provider)) {
            deal.missed |= _bit(deal, hour);
            if (!deal.excused) deal.penaltyDue += _price(deal, from, to) / 10;
        } else if (to - from == 1 hours) {
            deal.earned += _price(deal, from, to);
            _note("rental hours paid");
        } else if (seen != 0) {
            deal.earned += _price(deal, from, to) * seen / (to - from);
            _note("part hours of rentals paid");
        }
    }

    /// @return undecided The rate times the seconds that a tally could still prove.
    function _timeOut(Deal storage deal) private returns (uint256 undecided) {
        uint256 bit = 1;
        for (uint256 hour = _hourOf(deal.start); hour < deal.end; (hour, bit) = (hour + 1 hours, bit << 1)) {
            if (deal.judged & bit != 0) continue;
            (uint256 from, uint256 to) = _part(deal, hour);
            if (_tops(from, to) == 0) continue;
            if (hour > block.timestamp) return undecided + _rateSeconds(deal, from, deal.end);
            if (!_isOverdue(hour)) {
                undecided += _rateSeconds(deal, from, to);
            } else if (!deal.isLease) {
                _judge(deal, hour, 0);
                _note("rental hours timed out");
            }
        }
    }

    function _close(Deal storage deal) private returns (uint256 repaid) {
        (deal.open, deal.locked, deal.end) = (false, 0, _min(deal.end, block.timestamp));
        _unlist(deal.id);
        if (deal.start == 0) _note("leases never ready");
        if (deal.heldDiscount == 0) return 0;
        if (deal.endedBy == Ender.Renter && deal.missed == 0) repaid = deal.heldDiscount;
        _note(repaid != 0 ? bytes32("discounts repaid") : bytes32("discounts forgiven"));
    }

    function _rateSeconds(Deal storage deal, uint256 from, uint256 to) private view returns (uint256 sum) {
        Term[] storage bought = terms[deal.id];
        uint256 begins = deal.start;
        for (uint256 i; i < bought.length && begins < to; ++i) {
            uint256 ends = begins + bought[i].length;
            if (ends > from) sum += bought[i].rate * (_min(ends, to) - _max(begins, from));
            begins = ends;
        }
    }

    function _isOverdue(uint256 hour) private view returns (bool) {
        return block.timestamp >= hour + 1 hours + 7 days;
    }

    function _bit(Deal storage deal, uint256 hour) private view returns (uint256) {
        return 1 << (hour / 1 hours - deal.start / 1 hours);
    }
}
