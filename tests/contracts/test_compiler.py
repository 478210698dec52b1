"""tools/solc.js remembers the compiler's answers, and must never give a stale one."""

import json
import shutil
import subprocess

import pytest

from tests.support.shared import ROOT


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "tools").mkdir()
    shutil.copy(ROOT / "tools/solc.js", tmp_path / "tools")
    (tmp_path / "node_modules").symlink_to(ROOT / "node_modules")
    return tmp_path


def names_in_the_abi(checkout):
    source = {"content": 'import "Base.sol"; contract Main is Base {}'}
    settings = {"outputSelection": {"*": {"*": ["abi"]}}}
    question = json.dumps({"language": "Solidity", "sources": {"Main.sol": source}, "settings": settings})
    command = [checkout / "tools/solc.js", "--standard-json", "--base-path", checkout]
    answer = json.loads(subprocess.check_output(command, input=question, text=True))
    return "contracts" in answer and [each["name"] for each in answer["contracts"]["Main.sol"]["Main"]["abi"]]


def test_solc__same_input__compiles_again_only_when_an_imported_file_has_changed(checkout):
    assert not names_in_the_abi(checkout)
    for name in ("first", "second"):
        (checkout / "Base.sol").write_text(f"contract Base {{ uint256 public {name}; }}")
        assert names_in_the_abi(checkout) == [name]

    (remembered,) = (checkout / ".cache/solc").iterdir()
    remembered.write_text(remembered.read_text().replace("second", "remembered"))

    assert names_in_the_abi(checkout) == ["remembered"]
