"""The docs name only what exists, and their examples run."""

import pkgutil
import re

import pytest
from helpers import ROOT

PACKAGE = ROOT / "tmn_ref"
METHOD = (ROOT / "docs/method.md").read_text(encoding="utf-8")
USAGE = (ROOT / "docs/usage.md").read_text(encoding="utf-8")


def test_the_guide_names_real_functions_files_and_tests():
    names = set(re.findall(r"`(\w+(?:[./]\w+)+)`", METHOD))
    assert len(names) > 20
    for name in names:
        if name.endswith(".py"):
            assert any(
                (directory / name).exists() for directory in (ROOT, PACKAGE, PACKAGE / "method")
            )
        else:
            outside = name.split(".")[0] in ("tuned", "kernels")
            assert callable(pkgutil.resolve_name(f"tmn_ref.{'' if outside else 'method.'}{name}"))
    tests = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/*.py"))
    assert {*re.findall(r"`(test_\w+)`", METHOD)} <= {*re.findall(r"def (test_\w+)", tests)}


@pytest.mark.parametrize(
    "example", re.findall(r"```python\n(.*?)```", USAGE + METHOD, re.S), ids=len
)
def test_the_examples_run(example, tmp_path, monkeypatch):
    assert "assert" in example
    monkeypatch.chdir(tmp_path)
    exec(example, {})
