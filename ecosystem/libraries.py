"""Trains a small model of each library, with the library's own module and dataloader, on random data.

Each function takes a Trainer and a checkpoint to resume from. Dropout is off, so that runs in parts can be compared.
"""

from typing import Any, Optional

import numpy as np
import torch
from torch.utils.data import DataLoader


def chemprop(trainer: Any, ckpt_path: Optional[str]) -> None:
    from chemprop import data, featurizers, models, nn

    molecules = ["C" * length + end for length in range(1, 13) for end in ("O", "N", "c1ccccc1", "C(=O)O")]
    points = [data.MoleculeDatapoint.from_smi(smiles, np.array([len(smiles) / 10])) for smiles in molecules]
    dataset = data.MoleculeDataset(points, featurizers.SimpleMoleculeMolGraphFeaturizer())
    model = models.MPNN(nn.BondMessagePassing(d_h=16), nn.MeanAggregation(), nn.RegressionFFN(input_dim=16))
    trainer.fit(model, data.build_dataloader(dataset, batch_size=8), ckpt_path=ckpt_path)


def darts(trainer: Any, ckpt_path: Optional[str]) -> None:
    from darts import TimeSeries
    from darts.models import NBEATSModel

    series = [TimeSeries.from_values(np.random.randn(24).cumsum().astype("float32")) for _ in range(3)]
    options = {"num_stacks": 2, "layer_widths": 16, "batch_size": 8, "n_epochs": trainer.max_epochs, "random_state": 0}
    model = NBEATSModel(6, 3, **options)
    model.load_ckpt_path = ckpt_path
    model.fit(series, trainer=trainer)


def gluonts(trainer: Any, ckpt_path: Optional[str]) -> None:
    import pandas
    from gluonts.torch import DeepAREstimator

    start = pandas.Period("2020-01-01", "D")
    series = [{"start": start, "target": np.random.randn(48).cumsum().astype("float32")} for _ in range(4)]
    options = {"hidden_size": 8, "dropout_rate": 0.0, "lags_seq": [1, 2], "batch_size": 8, "num_batches_per_epoch": 6}
    estimator = DeepAREstimator("D", prediction_length=3, **options)
    model = estimator.create_lightning_module()
    data = estimator.create_transformation().apply(series)
    trainer.fit(model, estimator.create_training_data_loader(data, model), ckpt_path=ckpt_path)


def peft(trainer: Any, ckpt_path: Optional[str]) -> None:
    from peft import LoraConfig, get_peft_model
    from tokenizers import Tokenizer, models
    from transformers import DataCollatorForLanguageModeling, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    import lightning as L

    class Adapting(L.LightningModule):
        """Fine-tunes a language model with LoRA, and returns the loss that Transformers computes."""

        def __init__(self) -> None:
            super().__init__()
            sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
            net = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes))
            self.net = get_peft_model(net, LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))

        def training_step(self, batch: Any) -> torch.Tensor:
            return self.net(**batch).loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(parameter for parameter in self.parameters() if parameter.requires_grad)

    padding = "0"
    words = Tokenizer(models.WordLevel({str(index): index for index in range(32)}))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token=padding)
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    texts = [{"input_ids": np.random.randint(2, 32, length).tolist()} for length in np.random.randint(3, 24, 48)]
    trainer.fit(Adapting(), DataLoader(texts, 8, shuffle=True, collate_fn=collate), ckpt_path=ckpt_path)


def pytorch_forecasting(trainer: Any, ckpt_path: Optional[str]) -> None:
    import pandas
    from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

    rows = {"time": np.tile(np.arange(24), 3), "series": np.repeat(list("abc"), 24), "value": np.random.randn(72)}
    dataset = TimeSeriesDataSet(
        pandas.DataFrame(rows),
        "time",
        "value",
        ["series"],
        max_encoder_length=6,
        max_prediction_length=3,
        time_varying_unknown_reals=["value"],
        add_relative_time_idx=True,
    )
    model = TemporalFusionTransformer.from_dataset(dataset, hidden_size=8, dropout=0.0)
    trainer.fit(model, dataset.to_dataloader(batch_size=8), ckpt_path=ckpt_path)


def torch_geometric(trainer: Any, ckpt_path: Optional[str]) -> None:
    from torch_geometric.data.lightning import LightningDataset
    from torch_geometric.datasets import FakeDataset
    from torch_geometric.nn import GIN, global_mean_pool

    import lightning as L

    class Classifier(L.LightningModule):
        """The library has networks and datamodules, and leaves the step to its users."""

        def __init__(self) -> None:
            super().__init__()
            self.net = GIN(4, 16, 2, 3)

        def training_step(self, graphs: Any) -> torch.Tensor:
            logits = global_mean_pool(self.net(graphs.x, graphs.edge_index), graphs.batch)
            return torch.nn.functional.cross_entropy(logits, graphs.y)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters())

    graphs = FakeDataset(48, avg_num_nodes=12, avg_degree=3, num_channels=4, num_classes=3)
    trainer.fit(Classifier(), datamodule=LightningDataset(graphs, batch_size=8), ckpt_path=ckpt_path)


def scvi_tools(trainer: Any, ckpt_path: Optional[str]) -> None:
    import scvi

    scvi.settings.seed = 0
    cells = scvi.data.synthetic_iid(batch_size=30, n_genes=20)
    scvi.model.SCVI.setup_anndata(cells)
    model = scvi.model.SCVI(cells, n_hidden=16, dropout_rate=0.0)
    data = scvi.dataloaders.DataSplitter(model.adata_manager, train_size=0.8, batch_size=8)
    trainer.fit(scvi.train.TrainingPlan(model.module), datamodule=data, ckpt_path=ckpt_path)


def torchgeo(trainer: Any, ckpt_path: Optional[str]) -> None:
    from torchgeo.datasets import stack_samples
    from torchgeo.trainers import SemanticSegmentationTask

    patches = [{"image": torch.randn(3, 64, 64), "mask": torch.randint(3, (64, 64))} for _ in range(24)]
    task = SemanticSegmentationTask("fcn", in_channels=3, num_classes=3, num_filters=8, ignore_index=0)
    loaders = (DataLoader(patches, 8, shuffle=shuffle, collate_fn=stack_samples) for shuffle in (True, False))
    trainer.fit(task, *loaders, ckpt_path=ckpt_path)


# with the package from which each imports Lightning
LIBRARIES = {
    "chemprop": (chemprop, "lightning.pytorch"),
    "darts": (darts, "pytorch_lightning"),
    "gluonts": (gluonts, "lightning.pytorch"),
    "peft": (peft, "lightning.pytorch"),
    "pytorch-forecasting": (pytorch_forecasting, "lightning.pytorch"),
    "torch-geometric": (torch_geometric, "lightning.pytorch"),
    "scvi-tools": (scvi_tools, "lightning.pytorch"),
    "torchgeo": (torchgeo, "lightning.pytorch"),
}
