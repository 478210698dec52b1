// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {ILedger} from "../../contracts/interfaces/ILedger.sol";
import {LeaseLine, Record} from "../../contracts/interfaces/Types.sol";
import {MarketBookings} from "./MarketBookings.sol";
import {VM} from "./Vm.sol";

/// @dev Plays both custodians. One is unlucky but honest. The other plants faults and inflates lines.
abstract contract MarketCustodians is MarketBookings {
    /// @dev Enough to build a posted record again.
    struct Entry {
        uint256 machine;
        bool wrongGross;
        bytes32 prevHash;
        bytes32 hash;
        LeaseLine[] lines;
    }

    mapping(uint256 site => mapping(uint256 hour => Entry[2])) internal entries;
    uint256[2] internal nextHours = [FIRST_HOUR, FIRST_HOUR];
    uint256[] internal faultyHours;
    /// @dev The hours at which the honest site lost its chain, with an excuse.
    uint256[] internal restartedHours;

    uint256[][2] private _keys;
    mapping(uint256 key => address) private _addresses;

    function post(uint256 seed) external step(seed) {
        if (_oneIn(4)) return _catchUp(_roll(2));
        _catchUp(HONEST);
        _catchUp(CHEAT);
    }

    function changeKey(uint256 seed) external step(seed) {
        uint256 site = _roll(2);
        if (_oneIn(2)) {
            uint256 key = _keys[site][_keys[site].length - 1 - _roll(_min(2, _keys[site].length))];
            uint256 since = block.timestamp - _roll(_oneIn(4) ? 7 days : 3 hours);
            if (voidSince[key] == 0 || since < voidSince[key]) {
                registry.revokeKey(_addresses[key], uint40(voidSince[key] = since));
            }
        }
        _rotate(site);
    }

    function _rotate(uint256 site) internal {
        uint256 key = 100 + 2 * _keys[site].length + site;
        _keys[site].push(key);
        registry.nameKey(_siteId(site), _addresses[key] = CHEATS.addr(key));
        VM.prank(_addresses[key]);
        registry.acceptKey(_siteId(site));
    }

    function _catchUp(uint256 site) internal {
        uint256 key = _keys[site][_keys[site].length - 1];
        uint256 first = nextHours[site];
        ILedger.Summary[] memory summaries = new ILedger.Summary[]((block.timestamp - first) / 1 hours);
        for (uint256 i; i < summaries.length; ++i) {
            uint256 hour = first + i * 1 hours;
            (posts[site][hour].postedAt, posts[site][hour].key) = (block.timestamp, key);
            // Faults go in the latest hours, which are the ones that bookings are waiting for.
            uint256 fault = site == CHEAT && i + 3 >= summaries.length ? _roll(10) : type(uint256).max;
            if (fault < 3) faultyHours.push(hour);
            bytes32 left = _leafHash(_write(site, hour, 0, fault));
            bytes32 right = _leafHash(_write(site, hour, 1, fault));
            (summaries[i].root, summaries[i].recordCount) = (sha256(bytes.concat(hex"01", left, right)), 2);
        }
        nextHours[site] = first + summaries.length * 1 hours;
        VM.prank(_addresses[key]);
        ledger.postHours(_siteId(site), uint64(first), summaries);
    }

    function _record(uint256 site, uint256 hour, uint256 index) internal view returns (Record memory record) {
        Entry storage entry = entries[site][hour][index];
        (record.version, record.samples, record.hourStart) = (1, 60, uint64(hour));
        record.machineId = string(abi.encodePacked(bytes1(_machineId(entry.machine))));
        record.site = string(abi.encodePacked(bytes5(_siteId(site))));
        record.prevHash = entry.prevHash;
        if (entry.lines.length != 0) {
            LeaseLine[] memory lines = entry.lines;
            uint256 rateSeconds;
            for (uint256 i; i < lines.length; ++i) {
                record.gpuSeconds += lines[i].gpuSeconds;
                rateSeconds += uint256(lines[i].gpuSeconds) * lines[i].rateUsdcPerGpuHour;
            }
            record.tenantRef = lines.length == 1 ? lines[0].tenantRef : keccak256(abi.encode(lines));
            record.rateUsdcPerGpuHour = uint64(rateSeconds / record.gpuSeconds);
            record.grossUsdc = record.rateUsdcPerGpuHour * record.gpuSeconds / 1 hours;
        }
        if (entry.wrongGross) ++record.grossUsdc;
    }

    function _proof(uint256 site, uint256 hour, uint256 index)
        internal
        view
        returns (bytes32[] memory proof)
    {
        proof = new bytes32[](1);
        proof[0] = _leafHash(entries[site][hour][1 - index].hash);
    }

    /// @dev Whether a custodian may start its chain afresh in this hour.
    function _isExcused(uint256 site, uint256 hour) internal view returns (bool) {
        return _isVoid(site, hour - 1 hours)
            || posts[site][hour].postedAt > posts[site][hour - 1 hours].postedAt + 7 days;
    }

    /// @param fault 0 breaks a rule, 1 repeats a machine, 2 breaks the chain, and 3 inflates lines, which
    /// cannot be challenged.
    function _write(uint256 site, uint256 hour, uint256 index, uint256 fault) private returns (bytes32) {
        Entry storage entry = entries[site][hour][index];
        entry.machine = 2 * site + (fault == 1 ? 0 : index);
        if (fault == 0 && index == 1) entry.wrongGross = true;
        if (hour != FIRST_HOUR) {
            bool lost = site == HONEST && index == 1 && _isExcused(site, hour);
            if (lost) restartedHours.push(hour);
            if (!lost && (fault != 2 || index == 0)) {
                entry.prevHash = entries[site][hour - 1 hours][index].hash;
            }
        }
        // No booking can use an older hour, and metering a week of them would be slow.
        if (block.timestamp < hour + 27 hours) _meter(entry, hour, fault == 3);
        return entry.hash = ledger.recordHash(_record(site, hour, index));
    }

    function _meter(Entry storage entry, uint256 hour, bool inflated) private {
        LeaseLine[] storage lines = entry.lines;
        for (uint256 i; i < openIds.length; ++i) {
            Deal storage deal = deals[openIds[i]];
            if (deal.machine != entry.machine) continue;
            (, uint256 instants) = _part(deal, hour);
            uint256 seen = instants * deal.gpus;
            // Three minutes lost on every GPU just meet the SLA.
            if (seen != 0 && _oneIn(3)) {
                seen -= _min(seen, _oneIn(2) ? 3 * deal.gpus + _roll(2) : _roll(2 * seen));
            }
            if (seen == 0) continue;

            LeaseLine memory line = LeaseLine(_ref(openIds[i]), uint32(60 * seen), uint64(deal.rate));
            if (inflated) {
                lines.push(LeaseLine(line.tenantRef, uint32(GPUS * 1 hours), 3 * line.rateUsdcPerGpuHour));
                return;
            }
            uint256 place = lines.length;
            for (lines.push(); place != 0 && lines[place - 1].tenantRef > line.tenantRef; --place) {
                lines[place] = lines[place - 1];
            }
            lines[place] = line;
        }
    }

    function _leafHash(bytes32 hash) private pure returns (bytes32) {
        return sha256(bytes.concat(hex"00", hash));
    }
}
