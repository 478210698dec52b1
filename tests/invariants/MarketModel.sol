// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {MarketWorld} from "./MarketWorld.sol";

/// @dev What the market should hold, worked out from what was agreed and posted. It calls no contract,
/// and shares no code with them.
abstract contract MarketModel is MarketWorld {
    /// @dev A booking. `proved` and `met` have a bit for each hour that it touches.
    struct Deal {
        bool isLease;
        bool open;
        bool shed;
        uint256 renter;
        uint256 provider;
        uint256 machine;
        uint256 mask;
        uint256 gpus;
        uint256 rate;
        uint256 duration;
        uint256 start;
        uint256 end;
        uint256 escrow;
        uint256 locked;
        uint256 paid;
        uint256 proved;
        uint256 confirmed;
        uint256 met;
        uint256 judged;
        uint256 misses;
    }

    struct Stake {
        uint256 provider;
        uint256 agent;
        uint256 amount;
        uint256 leaving;
        uint256 leavesAt;
        uint256 since;
        uint256 until;
    }

    struct Post {
        uint256 postedAt;
        uint256 key;
        bool slashed;
    }

    /// @dev Free and locked together.
    uint256[HOLDERS] internal worth;
    Stake[2] internal stakes;
    mapping(uint256 id => Deal) internal deals;
    uint256 internal dealCount;
    /// @dev Oldest first.
    uint256[] internal openIds;
    mapping(uint256 site => mapping(uint256 hour => Post)) internal posts;
    mapping(uint256 key => uint256) internal voidSince;

    function _add(Deal memory deal) internal returns (uint256 id) {
        uint256 site = deal.machine / 2;
        for (uint256 i; i < openIds.length; ++i) {
            Deal storage other = deals[openIds[i]];
            bool clash = other.machine == deal.machine && other.mask & deal.mask != 0;
            require(!clash || other.end <= block.timestamp, "M3: a GPU was let twice");
        }
        (deal.open, deal.locked, deal.provider) = (true, deal.escrow, stakes[site].provider);
        deals[id = ++dealCount] = deal;
        openIds.push(id);
        require(_reserved(site) <= stakes[site].amount, "M8: a booking was taken without cover");
    }

    /// @dev Follows any accepted `prove`, `settle` or `end`.
    function _reckon(uint256 id) internal {
        Deal storage deal = deals[id];
        if (deal.isLease ? _reckonLease(deal) : _reckonRental(deal)) return;
        (deal.open, deal.locked, deal.end) = (false, 0, _min(deal.end, block.timestamp));
        uint256 i;
        while (openIds[i] != id) ++i;
        for (; i + 1 < openIds.length; ++i) {
            openIds[i] = openIds[i + 1];
        }
        openIds.pop();
    }

    function _takeLine(Deal storage deal, uint256 hour, uint256 gpuSeconds) internal {
        deal.proved |= _bit(deal, hour);
        uint256 seen = gpuSeconds / 60 / deal.gpus;
        if (!deal.isLease) {
            if (seen >= 57) deal.met |= _bit(deal, hour);
        } else if (gpuSeconds != 0) {
            (uint256 length, uint256 instants) = _part(deal, hour);
            deal.confirmed += length - _min(length, 60 * (instants - _min(instants, seen)));
        }
    }

    function _takeSlash(uint256 site, uint256 challenger) internal {
        Stake storage stake = stakes[site];
        uint256 loss = (stake.amount + stake.leaving + 9) / 10;
        uint256 ofLeaving = _min(loss, stake.leaving);
        if (ofLeaving != 0) _note("slashes of a leaving bond");
        stake.leaving -= ofLeaving;
        stake.amount -= loss - ofLeaving;
        worth[stake.provider] -= loss;
        worth[challenger] += loss / 5;
        worth[TREASURY] += loss - loss / 5;
        _note("slashes");
        _takeShedding(site);
    }

    function _takeShedding(uint256 site) internal {
        uint256 reserved = _reserved(site);
        uint256 count;
        for (uint256 i = openIds.length; reserved > stakes[site].amount; --i) {
            Deal storage deal = deals[openIds[i - 1]];
            if (deal.machine / 2 != site || deal.shed) continue;
            if (++count > 16) return _note("sheddings left unfinished");
            (deal.shed, deal.end) = (true, _min(deal.end, block.timestamp));
            reserved -= deal.locked;
            _note("bookings shed");
        }
    }

    function _reserved(uint256 site) internal view returns (uint256 total) {
        for (uint256 i; i < openIds.length; ++i) {
            Deal storage deal = deals[openIds[i]];
            if (deal.machine / 2 == site && !deal.shed) total += deal.locked;
        }
    }

    function _freeBond(uint256 site) internal view returns (uint256) {
        return stakes[site].amount - _min(stakes[site].amount, _reserved(site));
    }

    /// @dev The booking's seconds in the hour, and how many of them are the top of a minute.
    function _part(Deal storage deal, uint256 hour) internal view returns (uint256 length, uint256 instants) {
        uint256 from = deal.start > hour ? deal.start : hour;
        uint256 to = _min(deal.end, hour + 1 hours);
        if (deal.start != 0 && from < to) return (to - from, (to - 1) / 60 - (from - 1) / 60);
    }

    function _speaksFor(Deal storage deal, uint256 who) internal view returns (bool) {
        Stake storage stake = stakes[deal.machine / 2];
        return who == deal.provider || (who == stake.agent && stake.provider == deal.provider);
    }

    function _isVoid(uint256 site, uint256 hour) internal view returns (bool) {
        Post storage post = posts[site][hour];
        return voidSince[post.key] != 0 && post.postedAt >= voidSince[post.key];
    }

    function _isOverdue(uint256 hour) internal view returns (bool) {
        return block.timestamp >= hour + 25 hours;
    }

    function _bit(Deal storage deal, uint256 hour) internal view returns (uint256) {
        return 1 << (hour / 1 hours - deal.start / 1 hours);
    }

    function _ref(uint256 id) internal view returns (bytes32) {
        address rule = deals[id].isLease ? address(leases) : address(rentals);
        return keccak256(abi.encode(block.chainid, rule, id));
    }

    function _reckonLease(Deal storage deal) private returns (bool staysOpen) {
        if (deal.start == 0) {
            _note("leases never ready");
            return false;
        }
        uint256 undecided;
        for (uint256 hour = deal.start / 1 hours * 1 hours; hour < deal.end; hour += 1 hours) {
            (uint256 length,) = _part(deal, hour);
            if (deal.proved & _bit(deal, hour) == 0 && !_isOverdue(hour)) undecided += length;
        }
        uint256 charge = deal.confirmed * deal.gpus * deal.rate / 1 hours;
        if (charge > deal.paid) _note("lease hours paid");
        _pay(deal, charge - deal.paid, charge / 10 - deal.paid / 10);
        deal.locked = (deal.confirmed + undecided) * deal.gpus * deal.rate / 1 hours - charge;
        return undecided != 0;
    }

    function _reckonRental(Deal storage deal) private returns (bool staysOpen) {
        for (uint256 verdicts;; ++verdicts) {
            uint256 hour = deal.start + deal.judged * 1 hours;
            if (deal.misses == 3) _note("rentals closed by misses");
            if (deal.misses == 3 || hour + 1 hours > deal.end) return false;
            uint256 bit = 1 << deal.judged;
            if (verdicts == 32 || (deal.proved & bit == 0 && !_isOverdue(hour))) return true;

            bool settled = deal.met & bit != 0 && !_isVoid(deal.machine / 2, hour);
            if (settled) _pay(deal, deal.rate * deal.gpus, 0);
            else if (deal.met & bit != 0) _note("epochs voided while waiting");
            _note(settled ? bytes32("epochs settled") : bytes32("epochs missed"));
            deal.misses = settled ? 0 : deal.misses + 1;
            deal.locked -= deal.rate * deal.gpus;
            ++deal.judged;
        }
    }

    function _pay(Deal storage deal, uint256 amount, uint256 fee) private {
        deal.paid += amount;
        require(deal.paid <= deal.escrow, "M2: a booking cost more than it locked");
        worth[deal.renter] -= amount;
        worth[deal.provider] += amount - fee;
        worth[TREASURY] += fee;
    }
}
