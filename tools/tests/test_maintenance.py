import re
import shutil
import subprocess
import sys

import pytest

import proof
import series
import tree
import upstream

pytestmark = pytest.mark.packaging


def patches(project):
    return {path.name: path.read_text() for path in (project / "patches").glob("*.patch")}


def sources(folder):
    return {path.relative_to(folder): path.read_bytes() for path in (folder / "src").rglob("*.py")}


@pytest.mark.parametrize("topic", ["search-in-mid-training", "features"])
def test_new_line_rewrites_its_own_patch_and_at_most_the_features(project, python, topic):
    fork, before = project / "tools" / "fork.py", patches(project)
    python(fork, "assemble")
    python(fork, "refresh")
    assert patches(project) == before
    edited = project / "build/tree/src/lightning/pytorch/loops/fit_loop.py"  # which many patches touch
    text = "# an edit\n" + edited.read_text()
    edited.write_text(text)
    python(fork, "refresh", topic)
    changed = {name: mail for name, mail in patches(project).items() if mail != before[name]}
    (own,) = (name for name, mail in changed.items() if "+# an edit\n" in mail)
    assert own.endswith(f"{topic}.patch")
    assert set(changed) == {own, "features.patch"}
    shutil.rmtree(project / "build" / "tree")
    python(fork, "assemble")
    assert edited.read_text() == text


def test_small_patch_may_not_build_on_another(project, python):
    fork, before = project / "tools" / "fork.py", patches(project)
    python(fork, "assemble")
    edited = project / "build/tree/src/lightning/fabric/utilities/spike.py"
    edited.write_text(edited.read_text().replace("self._window.clear()", "self._window.clear()  # an edit"))
    assert "`sampler-order` would not apply alone" in python(fork, "refresh", "sampler-order", fails=True)
    assert patches(project) == before


def test_assembling_keeps_edits_that_were_not_written_back(project, python):
    fork, edited = project / "tools" / "fork.py", project / "build/tree/src/lightning/__about__.py"
    python(fork, "assemble")
    edited.write_text("# an edit\n")
    min((project / "patches").glob("*.patch")).unlink()
    assert "not written back" in python(fork, "assemble", fails=True)
    assert edited.read_text() == "# an edit\n"


def test_exported_series_applies_and_equals_the_package(project, tmp_path, python):
    table = python("-S", project / "tools" / "fork.py", "export", "--package-only", tmp_path / "out")  # -S: no packages
    assert re.search(r"^Run real batch size trials in the middle of training +#21903 +1\d\d$", table, re.MULTILINE)
    checkout, built = tmp_path / "checkout", tmp_path / "built"
    tree.start(checkout, upstream.base_wheel(), ignored=[])
    tree.git(checkout, "am", *sorted(map(str, (tmp_path / "out").iterdir())))
    tree.build(built)
    assert sources(checkout) == sources(built)
    for patch in tree.small_patches():
        text = (tmp_path / "out" / patch.name).read_text()
        for part in ("## What does this PR do?", "\nFixes #", "## Breaking changes", "pytorch/CHANGELOG.md"):
            assert part in text, patch.name
        reproduction = re.search(r"## Reproduction\n\n```python\n(.*?)```", text, re.DOTALL)
        assert re.search(r"\nFixes #\d", text) or reproduction[1].count("\n") < 30, patch.name


def test_file_that_no_small_patch_names_goes_with_the_features(project, tmp_path, python):
    (project / "src/lightning/pytorch/loops/new.py").write_text("NEW = 1\n")
    python(project / "tools" / "fork.py", "export", tmp_path / "out")
    assert [mail.name for mail in (tmp_path / "out").iterdir() if "NEW = 1" in mail.read_text()] == ["features.patch"]


def test_export_fails_on_a_carried_file_that_is_gone(project, tmp_path, python):
    (project / "src/lightning/fabric/utilities/_atomic_write.py").unlink()
    assert "_atomic_write.py" in python(project / "tools" / "fork.py", "export", tmp_path / "out", fails=True)
    assert not (tmp_path / "out").exists()


def test_fix_to_a_file_that_we_replace_can_be_edited(project, python):
    fork, file = project / "tools" / "fork.py", project / "build/tree/src/lightning/pytorch/tuner/batch_size_scaling.py"
    python(fork, "assemble")
    python(fork, "unlink")
    file.write_text(file.read_text().replace("the largest size that has passed", "an edit"))
    python(fork, "refresh", "search-downwards")
    assert "# an edit" in patches(project)["02-search-downwards.patch"]
    assert file.is_symlink()
    assert "an edit" not in file.read_text()


def test_small_pull_requests_are_small_and_apply_alone(tmp_path):
    checkout = tmp_path / "checkout"
    tree.start(checkout, upstream.base_wheel(), ignored=[])
    for mail in series.export(tmp_path / "out")[:-1]:
        assert 0 < series.added_source_lines(mail) <= 150, mail.name
        tree.git(checkout, "apply", "--index", "--include=src/*.py", str(mail))
        changed = tree.git(checkout, "diff", "--cached", "--name-only").split()
        # our settings are upstream's, and stricter in rules that its own files break
        ruff = [sys.executable, "-m", "ruff"]
        settings = ["--config", str(upstream.ROOT / "pyproject.toml"), *changed]
        assert subprocess.run([*ruff, "check", "--select=E501,F,I", *settings], cwd=checkout).returncode == 0, mail.name
        tree.git(checkout, "reset", "--hard")


def test_import_error_is_no_proof_of_a_fix(tmp_path, monkeypatch):
    monkeypatch.setattr(tree, "module_text", lambda *_: "import what_the_fix_adds\n")
    with pytest.raises(upstream.ForkError, match="fails by an assertion"):
        proof.check_fails_before(tree.patches()[0], tmp_path)


UNPRINTABLE = """
import os

class Trace:
    def __repr__(self):
        os._exit(1)

def test_fix():
    assert [Trace()] == [Trace()]
"""


def test_expected_failure_is_not_explained(tmp_path, monkeypatch):
    """Where ``CI`` is set pytest diffs both sides in full, which takes minutes for the traces of two runs."""
    monkeypatch.setenv("CI", "true")
    monkeypatch.setattr(tree, "module_text", lambda *_: UNPRINTABLE)
    proof.check_fails_before(tree.patches()[0], tmp_path / "checkout")


def test_crash_of_pytest_is_not_taken_for_a_missing_test(tmp_path, monkeypatch):
    (tmp_path / "conftest.py").write_text("def pytest_runtest_makereport():\n    raise TypeError\n")
    monkeypatch.setattr(tree, "module_text", lambda *_: "def test_fix():\n    assert False\n")
    with pytest.raises(upstream.ForkError, match="pytest itself failed"):
        proof.check_fails_before(tree.patches()[0], tmp_path)
