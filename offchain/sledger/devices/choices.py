"""Settings that are one of a few words."""

import re

from pydantic import AfterValidator


def one_of(*names: str) -> AfterValidator:
    """A name from this list, in any letter case and with or without hyphens."""

    def choose(text: str) -> str:
        for name in names:
            if name.replace("-", "") == re.sub(r"[-_ ]", "", text.lower()):
                return name
        raise ValueError(f"write one of {', '.join(names)}")

    return AfterValidator(choose)
