"""Site and machine ids as the contracts take them: left-aligned in one word."""


def pack_id(text: str) -> bytes:
    return text.encode().ljust(32, b"\0")


def unpack_id(word: bytes) -> str:
    return word.rstrip(b"\0").decode(errors="replace")
