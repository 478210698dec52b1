// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {ILeases} from "../../contracts/interfaces/ILeases.sol";
import {ILedger} from "../../contracts/interfaces/ILedger.sol";
import {IMarket} from "../../contracts/interfaces/IMarket.sol";
import {Leases} from "../../contracts/market/Leases.sol";
import {Proof, VM} from "./Proof.sol";

/// @dev Runs the real `Leases.settle`, with this contract as its Market. The booking has 63 GPUs and one
/// undecided hour, so that the money is symbolic and the loops are not.
contract SettleProofs is Proof {
    uint256 private constant ID = 1;
    uint256 private constant GPUS = 63;
    uint256 private constant LEASES_SLOT = 3;

    uint256 private _rate;
    uint256 private _locked;
    uint256 private _paid;
    uint256 private _fee;
    uint256 private _released;

    /// @dev The lease was last settled with `earlier` seconds confirmed, and now has `confirmed`.
    function check_C4_settleStaysWithinTheEscrow(
        uint24 earlier,
        uint24 confirmed,
        uint24 duration,
        uint64 rate,
        uint16 feeBps
    ) external proof {
        // The masks keep a day, `MAX_RATE` and `BPS`, and show the solver that the amounts fit 48 bits.
        (earlier, confirmed, duration) = (earlier % 2 ** 17, confirmed % 2 ** 17, duration % 2 ** 17);
        (rate, feeBps) = (rate % 2 ** 34, feeBps % 2 ** 14);
        VM.assume(earlier <= confirmed);
        VM.assume(uint256(confirmed) + 3600 <= duration);
        VM.assume(feeBps <= 10_000);
        uint256 escrow = duration * GPUS * rate / 3600;
        uint256 charged = earlier * GPUS * rate / 3600;
        uint256 fee = charged * feeBps / 10_000;
        (_rate, _locked) = (rate, escrow - charged);

        Leases leases =
            new Leases(IMarket(address(this)), ILedger(address(0)), ILeases.Terms(1, 1, 1, 1, feeBps));
        bytes memory slot = abi.encodePacked(
            uint24(0),
            uint48(fee),
            uint48(charged),
            uint48(escrow),
            uint32(0),
            confirmed,
            duration,
            ILeases.State.Started
        );
        VM.store(address(leases), keccak256(abi.encode(ID, LEASES_SLOT)), bytes32(slot));
        (bool ok,) = address(leases).call(abi.encodeCall(Leases.settle, (ID)));
        assert(ok);

        ILeases.Lease memory lease = leases.getLease(ID);
        assert(lease.charged == confirmed * GPUS * rate / 3600);
        assert(lease.charged <= escrow);
        assert(lease.fee <= lease.charged);
        assert(fee + _fee == lease.fee);
        assert(charged + _paid + _fee == lease.charged);
        assert(_paid + _fee + _released <= _locked);
    }

    function unlock(uint256, uint64 paid, uint64 fee, uint64 released) external {
        (_paid, _fee, _released) = (paid, fee, released);
    }

    function getBooking(uint256) external view returns (IMarket.Booking memory booking) {
        booking.isOpen = true;
        booking.rule = msg.sender;
        booking.end = 3600;
        booking.gpus = uint64(2 ** GPUS - 1);
        booking.rate = uint64(_rate);
        booking.locked = uint64(_locked);
    }
}
