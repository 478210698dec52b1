"""Faults that the proofs must find: the property, the contract, and the text to replace."""

RECORDS = "libraries/Records.sol"
TIME = "libraries/LeaseTime.sol"
TREE = "libraries/MerkleTree.sol"
LINES = "libraries/LeaseLines.sol"
EXTENSIONS = "libraries/Extensions.sol"
VERDICTS = "libraries/Verdicts.sol"
LEASES = "market/Leases.sol"
CHARGE = "gpuSeconds * ratePerGpuHour / 1 hours"

MUTANTS = [
    ("R1", RECORDS, "grossUsdc != chargeDown", "grossUsdc > chargeDown"),
    ("R1", RECORDS, "if (gpus == 0) return Verdict.MachineNotListed", "require(gpus != 0)"),
    ("R2", "libraries/Limits.sol", "MAX_WATTS = 100_000", "MAX_WATTS = 1_100_000"),
    ("I1", "libraries/Ids.sol", " || text[text.length - 1] == 0", ""),
    ("L1", LINES, "line.tenantRef <= lastRef", "line.tenantRef < lastRef"),
    ("T1", TIME, "hourStart + 1 hours", "hourStart + 1 hours - 1"),
    ("T2", TIME, "start > hourStart ? start : hourStart", "start"),
    ("T3", TIME, "(to + 59) / 60", "(to + 60) / 60"),
    ("T4", TIME, "Math.saturatingSub(to - from,", "Math.saturatingSub(60 * instants(from, to),"),
    ("T5", TIME, "if (gpuMinutes == 0) return 0", "if (gpuMinutes == 0) return to % 60"),
    ("T6", TIME, "gpuMinutes / gpuCount", "(gpuMinutes + 1) / gpuCount"),
    ("T7", TIME, "gpuMinutes / gpuCount", "(gpuMinutes - 1) / gpuCount"),
    ("E1", EXTENSIONS, "else low = middle + 1", "else low = high"),
    ("E1", EXTENSIONS, "(time - term.from)", "time"),
    ("V1", VERDICTS, "] |= (", "] = ("),
    ("V1", VERDICTS, "<< (number % 128 * 2)", "<< (number % 64 * 2)"),
    ("C1", RECORDS, CHARGE, "(gpuSeconds * ratePerGpuHour + 1800) / 1 hours"),
    ("C2", RECORDS, CHARGE, "uint32(gpuSeconds) * ratePerGpuHour / 1 hours"),
    ("C3", RECORDS, CHARGE, "uint16(gpuSeconds) * ratePerGpuHour / 1 hours"),
    ("C4", LEASES, "FEE_BPS / BPS;", "FEE_BPS / (BPS - 1);"),
    ("C4", LEASES, "gpuMinutes[i], booking.gpuCount)", "gpuMinutes[i], 1)"),
    ("C5", "libraries/Limits.sol", "BPS = 10_000", "BPS = 9_999"),
    ("M1", TREE, "(index ^ 1) > last", "(index ^ 1) >= last"),
    ("M2", TREE, "used == proof.length && ", ""),
    ("M2", TREE, " && node == root", " && node <= root"),
    ("M3", TREE, "if (index >= size) return false;", "if (index >= size) return size == 1 && leaf == root;"),
]
