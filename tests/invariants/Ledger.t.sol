// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {ILedger} from "../../contracts/interfaces/ILedger.sol";
import {IRegistry} from "../../contracts/interfaces/IRegistry.sol";
import {LedgerHandler} from "./LedgerHandler.sol";
import {VM} from "./Vm.sol";

/// @dev The numbers are those of SECURITY.md.
contract LedgerInvariants {
    LedgerHandler private handler;
    IRegistry private registry;
    ILedger private ledger;

    function setUp() external {
        VM.warp(1_790_000_000);
        handler = new LedgerHandler();
        registry = handler.REGISTRY();
        ledger = handler.LEDGER();
    }

    function targetContracts() external view returns (address[] memory targets) {
        targets = new address[](1);
        targets[0] = address(handler);
    }

    /// @dev In one, since Forge would make the same calls over again for each.
    function invariant_L1_to_L7_allHold() external view {
        require_L1_hoursAreGaplessAndWrittenOnce();
        require_L2_countEqualsMachinesInService();
        require_L3_finalStaysFinalAndVoidStaysVoid();
        require_L4_keyServesOnceAndHoldsNoOtherRole();
        require_L5_meterKeyOfABegunHourNeverChanges();
        require_L6_honestKeyCanAlwaysPost();
        require_L7_batchesAreGaplessWrittenOnceAndStayFinalOrVoid();
    }

    function require_L1_hoursAreGaplessAndWrittenOnce() private view {
        require(!handler.outOfOrderAccepted(), "an hour was accepted out of order");
        for (uint256 i; i < 2; ++i) {
            bytes32 site = handler.sites(i);
            require(ledger.nextHour(site) == handler.nextHour(site), "nextHour is not the end of the posts");
        }
        LedgerHandler.Post[] memory posts = handler.posts();
        for (uint256 i; i < posts.length; ++i) {
            bytes32 fingerprint = handler.fingerprint(posts[i].site, posts[i].hourStart);
            require(fingerprint == posts[i].fingerprint, "a posted hour changed");
        }
    }

    function require_L2_countEqualsMachinesInService() private view {
        require(!handler.wrongCountAccepted(), "a wrong count was accepted");
        LedgerHandler.Post[] memory posts = handler.posts();
        for (uint256 i; i < posts.length; ++i) {
            uint256 count = ledger.getHour(posts[i].site, posts[i].hourStart).summary.recordCount;
            uint256 machines = handler.machinesInService(posts[i].site, posts[i].hourStart);
            require(count == machines, "the machines of a posted hour changed");
        }
    }

    function require_L3_finalStaysFinalAndVoidStaysVoid() private view {
        LedgerHandler.Post[] memory posts = handler.posts();
        for (uint256 i; i < posts.length; ++i) {
            bool isFinal = ledger.isFinal(posts[i].site, posts[i].hourStart);
            bool isVoid = ledger.getHour(posts[i].site, posts[i].hourStart).voided;
            require(isFinal || !posts[i].seenFinal, "a final hour is final no more");
            require(isVoid || !posts[i].seenVoid, "a void hour is void no more");
            require(!(isFinal && isVoid), "an hour is both final and void");
        }
    }

    function require_L4_keyServesOnceAndHoldsNoOtherRole() private view {
        uint32 firstSiteKeys = registry.getSite(handler.sites(0)).keyCount;
        address[] memory keys = new address[](firstSiteKeys + registry.getSite(handler.sites(1)).keyCount);
        for (uint32 i; i < keys.length; ++i) {
            keys[i] = i < firstSiteKeys
                ? registry.getKey(handler.sites(0), i).key
                : registry.getKey(handler.sites(1), i - firstSiteKeys).key;
            require(!handler.everOwnerOrOperator(keys[i]), "a key has been owner or operator");
            for (uint256 j; j < i; ++j) {
                require(keys[j] != keys[i], "a key served twice");
            }
        }
    }

    function require_L5_meterKeyOfABegunHourNeverChanges() private view {
        LedgerHandler.MeterNote[] memory notes = handler.meterNotes();
        for (uint256 i; i < notes.length; ++i) {
            address key = handler.meterKeyAt(notes[i].machineId, notes[i].hourStart);
            require(key == notes[i].key, "the meter key of a begun hour changed");
        }
    }

    function require_L6_honestKeyCanAlwaysPost() private view {
        require(!handler.honestPostRefused(), "an honest post was refused");
    }

    function require_L7_batchesAreGaplessWrittenOnceAndStayFinalOrVoid() private view {
        require(!handler.wrongBatchAccepted(), "a batch was accepted out of order, empty or from another key");
        for (uint256 i; i < 2; ++i) {
            bytes32 site = handler.sites(i);
            require(
                ledger.nextBatch(site) == handler.batchCount(site) + 1,
                "nextBatch is not the end of the batches"
            );
        }
        LedgerHandler.Batch[] memory batches = handler.batches();
        for (uint256 i; i < batches.length; ++i) {
            LedgerHandler.Batch memory batch = batches[i];
            bool isFinal = ledger.isBatchFinal(batch.site, batch.number);
            bool isVoid = ledger.getBatch(batch.site, batch.number).voided;
            require(
                handler.batchFingerprint(batch.site, batch.number) == batch.fingerprint, "a batch changed"
            );
            require(isFinal || !batch.seenFinal, "a final batch is final no more");
            require(isVoid || !batch.seenVoid, "a void batch is void no more");
            require(!(isFinal && isVoid), "a batch is both final and void");
        }
    }
}
