// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {IChallenges} from "../../contracts/interfaces/IChallenges.sol";
import {ILeases} from "../../contracts/interfaces/ILeases.sol";
import {ILedger} from "../../contracts/interfaces/ILedger.sol";
import {IMarket} from "../../contracts/interfaces/IMarket.sol";
import {IRegistry} from "../../contracts/interfaces/IRegistry.sol";
import {IRentals} from "../../contracts/interfaces/IRentals.sol";
import {ITestDollar, deploy} from "./Deploy.sol";
import {VM, Vm} from "./Vm.sol";

interface MarketVm is Vm {
    function addr(uint256 key) external pure returns (address);
    function sign(uint256 key, bytes32 digest) external pure returns (uint8 v, bytes32 r, bytes32 s);
    function getNonce(address account) external view returns (uint64);
    function computeCreateAddress(address deployer, uint256 nonce) external pure returns (address);
    function envOr(string calldata name, uint256 otherwise) external view returns (uint256);
    function setEnv(string calldata name, string calldata value) external;
}

/// @dev The real contracts, the cast and the dice. This contract is governance.
abstract contract MarketWorld {
    MarketVm internal constant CHEATS = MarketVm(address(VM));

    // Accounts go by number: two renters, two operators for each site, these two, and two agents.
    uint256 internal constant TREASURY = 6;
    uint256 internal constant WATCHER = 7;
    uint256 internal constant HOLDERS = 8;
    uint256 internal constant ACCOUNTS = 10;
    uint256 internal constant NOBODY = ACCOUNTS;

    // Site s has the machines 2s and 2s + 1.
    uint256 internal constant HONEST = 0;
    uint256 internal constant CHEAT = 1;
    uint256 internal constant GPUS = 4;
    uint256 internal constant FIRST_HOUR = 1_790_002_800;
    string internal constant MODEL = "H100";

    IRegistry internal registry;
    ILedger internal ledger;
    ITestDollar internal dollar;
    IMarket internal market;
    ILeases internal leases;
    IRentals internal rentals;
    IChallenges internal challenges;
    address[ACCOUNTS + 1] internal accounts;

    mapping(bytes32 state => uint256) internal reached;
    uint256 private _dice;

    /// @dev The fuzzer repeats its favourite numbers, so the clock is mixed in.
    modifier step(uint256 seed) {
        _begin(seed);
        _;
    }

    function _deployAll() internal {
        VM.warp(FIRST_HOUR - 1);
        for (uint256 who; who < ACCOUNTS; ++who) {
            accounts[who] = CHEATS.addr(who + 1);
        }
        registry = IRegistry(deploy("Registry", abi.encode(this)));
        ledger = ILedger(deploy("Ledger", abi.encode(registry)));
        dollar = ITestDollar(deploy("TestDollar", abi.encode(6)));
        address settlement = deploy("Settlement", abi.encode(ledger, dollar));

        address next = CHEATS.computeCreateAddress(address(this), CHEATS.getNonce(address(this)) + 3);
        leases = ILeases(deploy("Leases", abi.encode(next, ledger, 50e6, 21_600, 300, 600, 1000)));
        rentals = IRentals(deploy("Rentals", abi.encode(next, ledger, 57, 3)));
        challenges = IChallenges(deploy("Challenges", abi.encode(next, ledger)));
        IMarket.Terms memory terms = IMarket.Terms(accounts[TREASURY], 8 days, 1000, 2000, 1250);
        market = IMarket(deploy("Market", abi.encode(settlement, leases, rentals, challenges, terms)));

        for (uint256 site; site < 2; ++site) {
            registry.addSite(_siteId(site), 0, accounts[2 + 2 * site], address(0));
            IRegistry.Enrolment[] memory machines = new IRegistry.Enrolment[](2);
            for (uint256 i; i < 2; ++i) {
                machines[i].machineId = _machineId(2 * site + i);
                (machines[i].gpus, machines[i].meterKey, machines[i].model) = (uint8(GPUS), address(1), MODEL);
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
        require(done || (reason.length >= 4 && bytes4(reason) != 0x4e487b71), "a contract panicked");
    }

    /// @dev A number below `sides`.
    function _roll(uint256 sides) internal returns (uint256) {
        _dice = uint256(keccak256(abi.encode(_dice)));
        return _dice % sides;
    }

    function _oneIn(uint256 sides) internal returns (bool) {
        return _roll(sides) == 0;
    }

    /// @dev Usually `who`, and now and then anyone.
    function _mostly(uint256 who) internal returns (uint256) {
        return _oneIn(8) ? _roll(ACCOUNTS) : who;
    }

    function _note(bytes32 state) internal {
        ++reached[state];
    }

    function _sign(uint256 key, bytes32 digest) internal pure returns (bytes memory) {
        (uint8 v, bytes32 r, bytes32 s) = CHEATS.sign(key, digest);
        return abi.encodePacked(r, s, v);
    }

    function _siteId(uint256 site) internal pure returns (bytes32) {
        return site == HONEST ? bytes32("IAD-4") : bytes32("FRA-1");
    }

    function _machineId(uint256 machine) internal pure returns (bytes32) {
        return bytes32(bytes1(uint8(0x61 + machine)));
    }

    function _min(uint256 a, uint256 b) internal pure returns (uint256) {
        return a < b ? a : b;
    }

    function _begin(uint256 seed) private {
        _dice = uint256(keccak256(abi.encode(seed, block.timestamp)));
        _note("calls");
    }
}
