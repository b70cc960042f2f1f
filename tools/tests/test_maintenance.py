import series
import tree
import upstream


def patches(project):
    return {path.name: path.read_text() for path in (project / "patches").iterdir()}


def test_edit_is_written_back_to_its_patch_alone(project, python):
    fork, before = project / "tools" / "fork.py", patches(project)
    python(fork, "assemble")
    python(fork, "refresh")
    assert patches(project) == before
    with (project / "build/tree/src/lightning/pytorch/utilities/memory.py").open("a") as file:
        file.write("# an edit\n")
    python(fork, "refresh")
    changed = {name: text for name, text in patches(project).items() if text != before[name]}
    assert list(changed) == ["05-out-of-memory.patch"]
    assert "+# an edit\n" in changed["05-out-of-memory.patch"]


def test_assembling_keeps_edits_that_were_not_written_back(project, python):
    fork, edited = project / "tools" / "fork.py", project / "build/tree/src/lightning/__about__.py"
    python(fork, "assemble")
    edited.write_text("# an edit\n")
    (project / "patches" / "08-search-ddp.patch").unlink()
    assert "not written back" in python(fork, "assemble", fails=True)
    assert edited.read_text() == "# an edit\n"


def test_exported_series_applies_and_equals_the_package(project, tmp_path, python):
    python("-S", project / "tools" / "fork.py", "export", tmp_path / "out")  # with no installed package at hand
    checkout, built = tmp_path / "checkout", tmp_path / "built"
    tree.start(checkout, upstream.base_wheel(), ignored=[])
    tree.git(checkout, "am", *sorted(map(str, (tmp_path / "out").iterdir())))
    tree.build(built)
    assert series.package_files(checkout) == series.package_files(built)
    for mail in (tmp_path / "out").iterdir():
        text = mail.read_text()
        for part in ("Fault:", "Cause:", "Change:", "Behaviour:", "Upstream issues:", "Needs:", "pytorch/CHANGELOG.md"):
            assert part in text, mail.name


def test_export_fails_on_a_file_of_no_pull_request(project, tmp_path, python):
    (project / "src/lightning/pytorch/loops/stray.py").touch()
    message = python(project / "tools" / "fork.py", "export", tmp_path / "out", fails=True)
    assert "stray.py belongs to no pull request" in message
    assert not (tmp_path / "out").exists()
