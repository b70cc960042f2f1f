"""Runs the Python snippets of the README and the docs, each page in a namespace of its own."""

import multiprocessing
import re
import textwrap

import pytest
import torch
from torch.utils.data import DataLoader

import lightning.pytorch as pl
from lightning.pytorch.cli import LightningCLI
from tests_pytorch.helpers.traced import Stream
from upstream import ROOT

PAGES = [
    page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if "```python" in page.read_text()
]


class Model(pl.LightningModule):
    def __init__(self, fails_at=None):
        super().__init__()
        self.layer = torch.nn.Linear(32, 1)
        self.batch_size = 4
        self.lr = 0.01
        self.fails_at = fails_at
        self.steps = []

    def train_dataloader(self):
        return DataLoader(torch.rand(64, 32), self.batch_size)

    def training_step(self, batch):
        if self.global_step == self.fails_at:
            raise InterruptedError
        self.steps.append(self.global_step)
        return (self.layer(batch) - 3).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(snippets, monkeypatch, model, steps):
    """A snippet's Trainer is cut to ``steps``."""

    class Short(pl.Trainer):
        def __init__(self, **flags):
            super().__init__(**{**flags, "max_steps": steps, "accelerator": "cpu", "enable_progress_bar": False})

    monkeypatch.setattr(pl, "Trainer", Short)
    namespace = {"__name__": "page", "trainer": Short(), "model": model, "dataset": Stream(8)}
    for snippet in snippets:
        exec(textwrap.dedent(snippet), namespace)  # noqa: S102
    return namespace


def snippets_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run(page, monkeypatch):
    pytest.importorskip("matplotlib")
    trainer = run(snippets_of(page), monkeypatch, Model(), steps=2)["trainer"]
    assert trainer.global_step == (0 if page.stem in ("distributed", "reference") else 2)  # those two start no run here


@pytest.mark.parametrize(
    "page",
    ["README.md", *(pytest.param(f"docs/{name}.md", marks=pytest.mark.long) for name in ("quickstart", "distributed"))],
)
def test_first_program_runs_as_it_stands(page, tmp_path, python):
    (tmp_path / "program.py").write_text(snippets_of(ROOT / page)[0])
    python("program.py")
    assert torch.load(next(tmp_path.rglob("*.ckpt")), weights_only=True)["global_step"] > 0


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", heading.replace(" ", "-")) for heading in headings], path


def test_first_snippet_on_resuming_resumes_in_a_second_process(monkeypatch):
    def crash():
        with pytest.raises(InterruptedError):
            run(first, monkeypatch, Model(fails_at=501), steps=503)

    first = snippets_of(ROOT / "docs" / "resuming.md")[:1]
    process = multiprocessing.get_context("fork").Process(target=crash)
    process.start()
    process.join()
    assert run(first, monkeypatch, Model(), steps=503)["model"].steps == [500, 501, 502]


def test_config_of_a_preemptible_job_resumes(monkeypatch, tmp_path):
    pytest.importorskip("jsonargparse")
    (config,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "resuming.md").read_text(), re.DOTALL)
    (tmp_path / "job.yaml").write_text(config)
    monkeypatch.setattr("sys.argv", ["train.py", "fit", "--config=job.yaml", "--trainer.max_steps=5"])

    class Stopping(Model):
        stops = [3]

        def __init__(self):
            super().__init__(self.stops.pop() if self.stops else None)

    with pytest.raises(InterruptedError):
        LightningCLI(Stopping)
    assert LightningCLI(Stopping).model.steps == [3, 4]
