// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {ILedger} from "../../contracts/interfaces/ILedger.sol";
import {Record} from "../../contracts/interfaces/Types.sol";
import {MarketPrices} from "./MarketPrices.sol";
import {VM} from "./Vm.sol";

/// @dev Plays the custodians. One is unlucky but honest. The other plants faults, as governance's own key does.
abstract contract MarketCustodians is MarketPrices {
    /// @dev Enough to build a posted record again.
    struct Entry {
        uint256 machine;
        bool wrongGross;
        bytes32 prevHash;
        bytes32 hash;
    }

    /// @dev An hour has two, or one once a machine has retired.
    mapping(uint256 site => mapping(uint256 hour => Entry[])) internal entries;
    uint256[2] internal nextHours = [FIRST_HOUR, FIRST_HOUR];
    /// @dev The hours that have a fault or a restarted chain, and so tempt a challenger.
    uint256[][2] internal oddHours;
    mapping(address key => uint256) internal voidSince;

    function post(uint256 seed) external step(seed) {
        _catchUp(_oneIn(3) ? HONEST : CHEAT);
    }

    function _catchUp(uint256 site) internal {
        uint256 first = nextHours[site];
        ILedger.Summary[] memory summaries = new ILedger.Summary[]((block.timestamp - first) / 1 hours);
        for (uint256 i; i < summaries.length; ++i) {
            uint256 hour = first + i * 1 hours;
            summaries[i].recordCount = hour < retiresAt[2 * site + 1] ? 2 : 1;
            // Trees for a whole week would be slow, so the hours between have none, and nobody challenges them.
            if (i == 0 || i + 3 >= summaries.length) {
                summaries[i].root = _writeHour(site, hour, summaries[i].recordCount);
            }
        }
        nextHours[site] = first + summaries.length * 1 hours;
        VM.prank(siteKeys[site]);
        ledger.postHours(_siteId(site), uint64(first), summaries);
    }

    function _record(uint256 site, uint256 hour, uint256 index) internal view returns (Record memory record) {
        Entry storage entry = entries[site][hour][index];
        (record.version, record.samples, record.hourStart) = (1, 60, uint64(hour));
        record.machineId = string(abi.encodePacked(bytes1(_machineId(entry.machine))));
        record.site = string(abi.encodePacked(bytes5(_siteId(site))));
        (record.prevHash, record.grossUsdc) = (entry.prevHash, entry.wrongGross ? 1 : 0);
    }

    function _isVoid(uint256 site, uint256 hour) internal view returns (bool) {
        Post storage posted = posts[site][hour];
        return voidSince[posted.key] != 0 && posted.postedAt >= voidSince[posted.key];
    }

    /// @dev Whether a custodian may start its chain afresh in this hour.
    function _mayRestart(uint256 site, uint256 hour) internal view returns (bool) {
        return _isVoid(site, hour - 1 hours)
            || posts[site][hour].postedAt > posts[site][hour - 1 hours].postedAt + 7 days;
    }

    function _leafHash(bytes32 hash) internal pure returns (bytes32) {
        return sha256(bytes.concat(hex"00", hash));
    }

    /// @dev The last record may break a rule (fault 0), repeat a machine (1) or break its chain (2).
    function _writeHour(uint256 site, uint256 hour, uint256 count) private returns (bytes32 root) {
        bool byGovernance = siteKeys[site] != ownKeys[site];
        posts[site][hour] = Post(block.timestamp, siteKeys[site], byGovernance, false);
        Entry[] storage before = entries[site][hour - 1 hours];
        uint256 fault = byGovernance ? _roll(3) : site == CHEAT ? _roll(8) : NEVER;
        if (site == HONEST && before.length != 0 && _mayRestart(site, hour)) fault = 2;
        if (fault < 3) oddHours[site].push(hour);

        for (uint256 index; index < count; ++index) {
            Entry storage entry = entries[site][hour].push();
            bool isLast = index + 1 == count;
            entry.machine = 2 * site + (fault == 1 ? 0 : index);
            entry.wrongGross = isLast && fault == 0;
            if (before.length != 0 && !(isLast && fault == 2)) entry.prevHash = before[index].hash;
            bytes32 leaf = _leafHash(entry.hash = ledger.recordHash(_record(site, hour, index)));
            root = index == 0 ? leaf : sha256(bytes.concat(hex"01", root, leaf));
        }
    }
}
