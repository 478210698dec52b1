"""TOML files that people edit."""

import re
import tomllib
from decimal import Decimal
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
)

from sledger.errors import InputError
from sledger.protocol.codec import explain
from sledger.system.files import MIB, read_text
from sledger.system.http import parse_url
from sledger.system.typed import parse_host_port


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True)


S = TypeVar("S", bound=Section)


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    folder: Path = info.context or Path()
    return folder / path.expanduser()


RelativePath = Annotated[Path, AfterValidator(_beside_the_file)]
Url = Annotated[str, AfterValidator(parse_url)]

# One URL, or several to try in turn.
Urls = Annotated[
    tuple[Url, ...],
    BeforeValidator(lambda urls: [urls] if isinstance(urls, str) else urls),
    Field(min_length=1, max_length=16),
]


def host_and_port(default_port: int) -> BeforeValidator:
    return BeforeValidator(lambda text: parse_host_port(str(text), default_port))


def parse_toml(shape: type[S], text: str, path: Path) -> S:
    try:
        return shape.model_validate(tomllib.loads(text, parse_float=Decimal), context=path.parent)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path}: it is not valid TOML: {error}. Text needs quotes around it.") from None
    except ValidationError as error:
        raise explain(error, str(path)) from None


def read_toml(shape: type[S], path: Path, limit: int = MIB) -> S:
    return parse_toml(shape, read_text(path, limit), path)


def one_of(*names: str) -> AfterValidator:
    """A name from this list, in any letter case and with or without hyphens."""

    def choose(text: str) -> str:
        for name in names:
            if name.replace("-", "") == re.sub(r"[-_ ]", "", text.lower()):
                return name
        raise ValueError(f"write one of {', '.join(names)}")

    return AfterValidator(choose)
