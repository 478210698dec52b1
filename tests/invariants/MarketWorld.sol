// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {IAdmissions} from "../../contracts/interfaces/IAdmissions.sol";
import {IChallenges} from "../../contracts/interfaces/IChallenges.sol";
import {ILeases} from "../../contracts/interfaces/ILeases.sol";
import {ILedger} from "../../contracts/interfaces/ILedger.sol";
import {IMarket} from "../../contracts/interfaces/IMarket.sol";
import {IRegistry} from "../../contracts/interfaces/IRegistry.sol";
import {IRentals} from "../../contracts/interfaces/IRentals.sol";
import {ITestDollar, deploy, deploySettlement} from "./Deploy.sol";
import {Dice} from "./Dice.sol";
import {VM, Vm} from "./Vm.sol";

interface MarketVm is Vm {
    function addr(uint256 key) external pure returns (address);
    function sign(uint256 key, bytes32 digest) external pure returns (uint8 v, bytes32 r, bytes32 s);
}

/// @dev The real contracts and the cast. This contract is governance.
abstract contract MarketWorld is Dice {
    MarketVm internal constant CHEATS = MarketVm(address(VM));

    // Accounts go by number: two renters, two operators for each site, these three, and two agents.
    // Only those below `HOLDERS` ever deposit.
    uint256 internal constant TREASURY = 6;
    uint256 internal constant WATCHER = 7;
    uint256 internal constant GOVERNANCE = 8;
    uint256 internal constant HOLDERS = 8;
    uint256 internal constant ACCOUNTS = 11;
    uint256 internal constant NOBODY = ACCOUNTS;

    // Site s has the machines 2s and 2s + 1, and the operators 2s + 2 and 2s + 3.
    uint256 internal constant HONEST = 0;
    uint256 internal constant CHEAT = 1;
    uint256 internal constant GPUS = 4;
    uint256 internal constant FIRST_HOUR = 1_790_002_800;
    uint256 internal constant FIRST_METER = 100;
    string internal constant MODEL = "H100";

    IRegistry internal registry;
    ILedger internal ledger;
    ITestDollar internal dollar;
    IMarket internal market;
    IAdmissions internal admissions;
    ILeases internal leases;
    IRentals internal rentals;
    IChallenges internal challenges;
    address[ACCOUNTS + 1] internal accounts;

    /// @dev The error of the latest `_try`.
    bytes4 internal refusal;

    function _deployAll() internal {
        VM.warp(FIRST_HOUR - 1);
        for (uint256 who; who < ACCOUNTS; ++who) {
            accounts[who] = CHEATS.addr(who + 1);
        }
        accounts[GOVERNANCE] = address(this);
        registry = IRegistry(deploy("Registry", abi.encode(this)));
        ledger = ILedger(deploy("Ledger", abi.encode(registry)));
        dollar = ITestDollar(deploy("TestDollar", abi.encode(6)));
        address settlement = address(deploySettlement(ledger, dollar));

        address next = CHEATS.computeCreateAddress(address(this), CHEATS.getNonce(address(this)) + 4);
        admissions = IAdmissions(deploy("Admissions", abi.encode(next, ledger)));
        leases = ILeases(deploy("Leases", abi.encode(admissions, 50e6, 21_600, 300, 600, 1000)));
        rentals = IRentals(deploy("Rentals", abi.encode(admissions, 57, 3, 1000)));
        challenges = IChallenges(deploy("Challenges", abi.encode(admissions)));
        IMarket.Terms memory terms = IMarket.Terms(accounts[TREASURY], 8 days, 1000, 2000, 1250);
        market =
            IMarket(deploy("Market", abi.encode(settlement, admissions, leases, rentals, challenges, terms)));

        for (uint256 site; site < 2; ++site) {
            registry.addSite(_siteId(site), 0, accounts[2 + 2 * site], address(0));
            IRegistry.Enrolment[] memory machines = new IRegistry.Enrolment[](2);
            for (uint256 i; i < 2; ++i) {
                machines[i].machineId = _machineId(2 * site + i);
                (machines[i].gpus, machines[i].model) = (uint8(GPUS), MODEL);
                machines[i].meterKey = CHEATS.addr(FIRST_METER + 2 * site + i);
            }
            registry.enrolMachines(_siteId(site), machines);
        }
        VM.warp(FIRST_HOUR);
    }

    /// @dev A refusal is an answer, but a panic or a bare revert is a bug.
    function _try(uint256 who, address target, bytes memory data) internal returns (bool done) {
        VM.prank(accounts[who]);
        bytes memory reason;
        (done, reason) = target.call(data);
        if (done) return true;
        refusal = bytes4(reason);
        require(reason.length >= 4 && refusal != 0x4e487b71, "a contract panicked");
    }

    /// @dev Usually `who`, and now and then anyone.
    function _mostly(uint256 who) internal returns (uint256) {
        return _oneIn(8) ? _roll(ACCOUNTS) : who;
    }

    function _sign(uint256 key, bytes32 digest) internal pure returns (bytes memory) {
        (uint8 v, bytes32 r, bytes32 s) = CHEATS.sign(key, digest);
        return abi.encodePacked(r, s, v);
    }

    function _siteId(uint256 site) internal pure returns (bytes32) {
        return site == HONEST ? bytes32("IAD-4") : bytes32("FRA-1");
    }

    function _siteOf(uint256 provider) internal pure returns (uint256) {
        return provider / 2 - 1;
    }

    function _machineId(uint256 machine) internal pure returns (bytes32) {
        return bytes32(bytes1(uint8(0x61 + machine)));
    }

    function _hourOf(uint256 time) internal pure returns (uint256) {
        return time - time % 1 hours;
    }
}
