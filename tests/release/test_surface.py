"""The guard that keeps a release's public names notices each kind of loss. `test_stored` applies it."""

import json
from pathlib import Path

import pytest

from tests.release import surface

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/surface.json"))
CHANGELOG = HERE.parents[1] / "CHANGELOG.md"


@pytest.fixture(scope="module")
def today():
    return surface.declared_surface()


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_bytecode__registry_and_ledger__is_the_releases(release):
    assert surface.bytecode_digests() == json.loads((release / "bytecode.json").read_text())["sha256"]


@pytest.mark.parametrize(
    ("kind", "owner", "name"),
    [
        ("commands", "sledger audit", "--quick"),
        ("commands", "sledger audit", "SLEDGER_INDEX"),
        ("configuration", "meter.toml", "holders.gpu_order"),
        ("python", "sledger.market", "Renter"),
        ("python", "Verifier", "site_hour"),
        ("python", "Renter.deposit", "permit"),
        ("abi", "Ledger", "nextBatch(bytes32)(uint32)"),
    ],
)
def test_guard__name_removed__fails_until_a_newer_version_names_it(today, kind, owner, name):
    without = today | {kind: today[kind] | {owner: [each for each in today[kind][owner] if each != name]}}
    entry, complaint = f"- `{owner}` has lost\n  `{name}`.\n", [f"{kind}: `{name}` of `{owner}`"]

    def gone(changelog):
        return list(surface.unannounced(today, without, f"# Changelog\n\n{changelog}", "0.9.0"))

    assert gone("## 0.10.0\n\n- Nothing.\n") == complaint
    assert gone(f"## 0.10.0\n\n{entry.replace('`', '')}") == complaint
    assert gone(f"## 0.10.0\n\n- `{owner}` is faster.\n- `other` has lost `{name}`.\n") == complaint
    assert gone(f"## 0.10.0\n\n- Nothing.\n\n## 0.9.0\n\n{entry}") == complaint
    assert gone(f"## 0.10.0\n\n{entry}") == []


def test_guard__group_removed__needs_one_entry_for_all_its_commands(today, monkeypatch):
    from sledger.cli import sledger

    listed = sledger.list_commands
    monkeypatch.setattr(sledger, "list_commands", lambda context: set(listed(context)) - {"slurm"})
    without = surface.declared_surface()

    assert list(surface.unannounced(today, without, "", "0.1.0")) == [
        f"commands: `sledger slurm{command}`" for command in ("", " relay", " show")
    ]
    assert list(surface.unannounced(today, without, "## 0.2.0\n- `sledger slurm` is gone.", "0.1.0")) == []
    assert list(surface.unannounced(without, today, "", "0.1.0")) == []
