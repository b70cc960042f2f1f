import os
import re
import sys
import venv
import zipfile

import pytest

import tree
import upstream

pytestmark = pytest.mark.packaging

VERSION = upstream.fork_version()
SEARCH = """
import importlib, sys, torch
root, pl = map(importlib.import_module, sys.argv[1:3])
demos, tuner = (importlib.import_module(f"{pl.__name__}.{name}") for name in ("demos.boring_classes", "tuner"))

class Model(demos.BoringModel):
    batch_size = 2

    def train_dataloader(self):
        return torch.utils.data.DataLoader(demos.RandomDataset(32, 100), batch_size=self.batch_size)

    def on_train_batch_start(self, batch, batch_idx):
        if len(batch) > 70:
            raise MemoryError

size = tuner.Tuner(pl.Trainer(logger=False, accelerator="cpu")).scale_batch_size(Model(), mode="binsearch", margin=0)
print(root.__version__, size, root.__file__.startswith(sys.argv[3]))
"""


def commit(project):
    for command in (["init", "-q", "-b", "main"], ["add", "-A"], ["commit", "-qm", "All"]):
        tree.git(project, *command)
    return f"git+{project.as_uri()}@main"


def environment(folder):
    venv.create(folder, symlinks=True)
    return folder / "bin" / "python", folder / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"


@pytest.mark.parametrize(
    ("name", "flavour", "modules"),
    [
        ("", upstream.LIGHTNING, ["lightning", "lightning.pytorch"]),
        ("pytorch", upstream.PYTORCH, ["pytorch_lightning"] * 2),
    ],
    ids=["lightning", "pytorch_lightning"],
)
def test_pip_from_git_replaces_stock_and_searches(project, tmp_path, python, name, flavour, modules):
    interpreter, packages = environment(tmp_path / "env")
    install = ("-m", "pip", "--python", interpreter, "install", "-q", "--no-deps", "--no-compile")
    python(*install, upstream.base_wheel(flavour))
    python(*install, commit(project), PACKAGE_NAME=name)
    assert [path.name for path in packages.glob("*.dist-info")] == [f"{flavour.package}-{VERSION}.dist-info"]
    assert python("-c", SEARCH, *modules, packages, PYTHONPATH=packages).split() == [VERSION, "70", "True"]


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_requirements_file_of_the_quickstart_patches_both_packages(project, tmp_path, python, installer):
    interpreter, packages = environment(tmp_path / "env")
    lines = re.findall(
        r"^\S+ @ git\+<url>@main.*", (upstream.ROOT / "docs" / "quickstart.md").read_text(), flags=re.MULTILINE
    )
    url = commit(project).replace("file://", "file://localhost" if installer == "pip" else "file://")  # it wants a host
    (tmp_path / "requirements.txt").write_text("\n".join(lines).replace("git+<url>@main", url))
    command = ["pip", "--python", interpreter, "install", "--no-compile"]
    if installer == "uv":
        command = ["uv", "pip", "install", "--python", interpreter, "--cache-dir", tmp_path / "cache"]
    python("-m", *command, "--no-deps", "-r", "requirements.txt")
    found = sorted(path.name for path in packages.glob("*.dist-info"))
    assert found == [f"lightning-{VERSION}.dist-info", f"pytorch_lightning-{VERSION}.dist-info"]
    assert (packages / "pytorch_lightning/tuner/report.py").exists()


def build(python, project, hook, **variables):
    code = f"import backend; print(backend.{hook}({hook.replace('editable', 'wheel')[6:]}_directory='..'))"
    return project.parent / python("-c", code, cwd=project, PYTHONPATH=project / "tools", **variables).strip()


def test_uv_from_the_sdist_gives_the_same_package(project, tmp_path, python):
    interpreter, packages = environment(tmp_path / "env")
    sdist = build(python, project, "build_sdist")
    python("-m", "uv", "pip", "install", "--no-cache", "--no-deps", "--python", interpreter, sdist)
    with zipfile.ZipFile(build(python, project, "build_wheel")) as wheel:
        names = [name for name in wheel.namelist() if not name.endswith("RECORD")]
        assert [name for name in names if wheel.read(name) != (packages / name).read_bytes()] == []
    assert (interpreter.parent / "fabric").exists()
    assert (packages / "lightning" / "py.typed").exists()


def test_wheel_keeps_upstreams_requirements(project, python):
    def requirements(path):
        with zipfile.ZipFile(path) as wheel:
            text = wheel.read(next(name for name in wheel.namelist() if name.endswith("METADATA"))).decode()
        return [line for line in text.split("\n\n")[0].splitlines() if line.startswith(("Requires-", "Provides-"))]

    assert requirements(build(python, project, "build_wheel")) == requirements(upstream.base_wheel()) != []


def test_editable_install_links_to_src(project, python):
    with zipfile.ZipFile(build(python, project, "build_editable")) as wheel:
        folder = wheel.read("lightning_fork.pth").decode().strip()
    module = "lightning/pytorch/tuner/report.py"
    assert (project / folder / module).resolve() == (project / "src" / module).resolve()


def failure(python, project, **variables):
    code = "import backend; backend.build_wheel('..')"
    message = python("-c", code, fails=True, cwd=project, PYTHONPATH=project / "tools", **variables)
    assert "Traceback" not in message
    return message


def test_wrong_hash(project, python):
    assert "Wrong hash" in failure(python, project, LIGHTNING_BASE_WHEEL=upstream.base_wheel(upstream.PYTORCH))


def test_patch_that_does_not_apply(project, python):
    patch = project / "patches" / "features.patch"
    patch.write_text(patch.read_text().replace("\n-        ", "\n-        changed "))
    assert f"patches/{patch.name} does not apply" in failure(python, project)


def test_no_git(project, python):
    assert "git was not found" in failure(python, project, PATH=project)


def test_no_way_to_get_the_base(project, python):
    for wheel in (project / "build" / "base").iterdir():
        wheel.unlink()
    message = failure(python, project, PIP_NO_INDEX=1, PIP_FIND_LINKS=project)
    assert "Could not download the base" in message
    assert "LIGHTNING_BASE_WHEEL" in message


def test_uvs_index_settings_reach_the_download(project, tmp_path, python):
    (project / "build" / "base").rename(tmp_path / "mirror")
    variables = {"UV_FIND_LINKS": tmp_path / "mirror", "UV_OFFLINE": 1, "PIP_CONFIG_FILE": os.devnull}
    assert "UV_FIND_LINKS" in failure(python, project, **{**variables, "UV_FIND_LINKS": project})
    assert build(python, project, "build_wheel", **variables).exists()
