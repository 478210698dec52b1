"""Readers for GPUs, PDUs and BMCs."""

import sys

# Wherever pysmi is installed, pysnmp loads it to compile MIBs: 6 MB, and 0.6 s for each reading.
# Numeric OIDs need none, and this makes its import fail.
sys.modules.setdefault("pysmi", None)  # type: ignore[arg-type]
