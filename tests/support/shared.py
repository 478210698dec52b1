"""Third-party recordings and vectors, which lie beside the checkout and are not part of it."""

from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
ABSENT = "third-party data is absent"


def shared(name):
    path = SHARED / name
    if not path.exists():
        pytest.skip(f"{ABSENT}: ../shared/{name}")
    return path
