"""The collector's TOML file."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from sledger.allocations.readers.values import parse_word
from sledger.system.config import RelativePath, Section, Text, Url, filled, host_and_port, one_of, parse_toml
from sledger.system.files import write_atomically
from sledger.system.typed import parse_duration

_Seconds = Annotated[int, BeforeValidator(parse_duration), Field(le=10 * 366 * 86_400)]

_TEMPLATE = """\
version = 1

# This cluster's name. Each collector of one database needs its own.
name = {name}
# An SQLite file, or a URL like postgresql://USER@HOST/DATABASE.
db = {db}
# Where /metrics and /health are served.
monitor = "127.0.0.1:8741"
"""
_KUBERNETES = """
# Follow a Kubernetes cluster. A collector has either this table or [slurm].
[kubernetes]
# The address of the cluster's API server.
url = {url}
# The token of an account that may list and watch pods and resourceclaims. It is read again for each request.
token_file = {token_file}
# The certificate of the cluster's authority.
ca_file = {ca_file}
# The label that names a pod's tenant, in place of its namespace.
# tenant_label = "team"
"""
_SLURM = """
# Follow a Slurm cluster. A collector has either this table or [kubernetes].
[slurm]
# The `sacct` program to run.
sacct = "sacct"
# A job's tenant is its "account" or its "user".
tenant = "account"
# How often to ask Slurm.
every = "5m"
# How far back to look for late records and corrections.
look_back = "1d"
"""


def _database_from(folder: Path, where: str) -> str:
    where = where.removeprefix("sqlite:///")
    return where if "://" in where else str(folder / where)


class KubernetesConfig(Section):
    url: Url
    token_file: RelativePath
    ca_file: RelativePath | None = None
    tenant_label: Text | None = None
    #: How often the watch on the cluster is renewed. At most 45s, since a minute's silence counts as a loss.
    every: Annotated[_Seconds, Field(le=45)] = "15s"  # type: ignore[assignment]


class SlurmConfig(Section):
    sacct: Annotated[Text, Field(min_length=1)] = "sacct"
    tenant: Annotated[str, one_of("account", "user")] = "account"
    every: _Seconds = "5m"  # type: ignore[assignment]
    look_back: _Seconds = "1d"  # type: ignore[assignment]


class CollectorConfig(Section):
    version: Literal[1]
    name: Annotated[str, AfterValidator(parse_word)]
    db: Annotated[
        Text, Field(min_length=1), AfterValidator(lambda where, info: _database_from(info.context, where))
    ]
    monitor: Annotated[tuple[str, int], host_and_port(8741)] | None = None
    kubernetes: KubernetesConfig | None = None
    slurm: SlurmConfig | None = None

    @model_validator(mode="after")
    def _one_cluster(self) -> Self:
        if bool(self.kubernetes) == bool(self.slurm):
            raise ValueError("give either [kubernetes] or [slurm]; a collector follows one cluster")
        return self


def create_config(path: Path, name: str, db: str, **kubernetes: str) -> None:
    """With no settings of Kubernetes, it is for Slurm."""
    db = _database_from(Path.cwd(), db)
    text = filled(_TEMPLATE + (_KUBERNETES if kubernetes else _SLURM), name=name, db=db, **kubernetes)
    parse_toml(CollectorConfig, text, path)
    write_atomically(path, text.encode(), mode=0o640, replace=False)
