import pytest


@pytest.fixture
def recorded(business):
    """The first day is posted. It bills tenant-a $48 and tenant-b $24."""
    business.open()
    business.agree("a", "--rate 2")
    business.agree("b", "--rate 2")
    business.meter(0, 1, 2)
    return business


@pytest.fixture
def invoiced(recorded):
    assert recorded.invoice() == [("invoice", "48.00"), ("invoice", "24.00")]
    return recorded
