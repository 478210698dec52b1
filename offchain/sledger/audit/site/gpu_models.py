"""The thresholds of the flags, by model of GPU."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from sledger.system.config import Section, read_toml

_Positive = Annotated[int, Field(strict=True, gt=0)]


class GpuModel(Section):
    names: tuple[Annotated[str, Field(min_length=1)], ...]
    limit_watts: _Positive
    idle_watts: _Positive
    least_watts: _Positive
    host_watts: _Positive
    hot_celsius: _Positive
    reason: str


class GpuModels(Section):
    version: Literal[1]
    model: tuple[GpuModel, ...]

    def find(self, listed: str) -> GpuModel | None:
        def is_named(name: str) -> bool:
            return bool(re.search(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", listed, re.IGNORECASE))

        return next((model for model in self.model if any(map(is_named, model.names))), None)


def read_models(path: Path | None = None) -> GpuModels:
    return read_toml(GpuModels, path or Path(__file__).with_suffix(".toml"))
