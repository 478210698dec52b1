"""The meter's signing keys."""

from collections.abc import Callable

from sledger.meter.config import MeterConfig
from sledger.protocol.signing import Key
from sledger.system.secrets import read_secret


def read_keys(config: MeterConfig) -> Callable[[int], Key]:
    """Gives the key for the hour that starts at a time."""
    key = Key(read_secret(config.key_file))
    if config.next_key is None:
        return lambda _: key
    next_key, from_hour = Key(read_secret(config.next_key.key_file)), config.next_key.from_hour
    return lambda hour_start: next_key if hour_start >= from_hour else key
