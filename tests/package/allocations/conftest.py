import csv
import io

import pytest

from sledger.allocations import Allocations


@pytest.fixture
def db(tmp_path):
    return tmp_path / "allocations.db"


@pytest.fixture
def allocations(db):
    with Allocations(db) as allocations:
        yield allocations


@pytest.fixture(params=["sqlite", "postgresql"])
def any_db(request, db):
    return (
        f"sqlite:///{db}" if request.param == "sqlite" else request.getfixturevalue("postgres").new_database()
    )


@pytest.fixture
def any_allocations(any_db):
    with Allocations(any_db) as allocations:
        yield allocations


@pytest.fixture
def command(sledger, db):
    return lambda *arguments: sledger("allocations", *arguments, "--db", db)


@pytest.fixture
def load(command, tmp_path):
    """Imports this text as a file, and runs."""

    def load(text, *options, name="file.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        result = command("import", tmp_path / name, *options)
        if result.code == 0:
            assert command("run", "--until", "2026-12-01T00:00Z").code == 0
        return result

    return load


@pytest.fixture
def exported(command):
    """Each total's quantity, by the values of the columns given."""

    def exported(columns, *options):
        rows = csv.DictReader(io.StringIO(command("export", "--group-by", columns, *options).out))
        return {" ".join(filter(None, map(row.get, columns.split(",")))): row["quantity"] for row in rows}

    return exported
