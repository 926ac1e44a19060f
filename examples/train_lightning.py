"""A Lightning script, made fault tolerant by its `strategy=`.

    pip install '.[lightning]'
    ftrt run --replicas 3 examples/train_lightning.py --out run1

Kill any replica while it runs: the weights, the log and the checkpoints come out the same. Repeat
the command to go on from the last checkpoint.
"""

import argparse

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, Subset

from ftrt.integrations.lightning import Strategy
from ftrt.launch.demo_model import CONTEXT, CharDataset, CharTransformer, load_text, loss_fn

parser = argparse.ArgumentParser()
parser.add_argument("--text", metavar="FILE", help="default: Python's language reference")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--out", default="lightning_run", metavar="DIR")
args = parser.parse_args()


class LanguageModel(L.LightningModule):
    def __init__(self, vocabulary_size, lr=3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.net = CharTransformer(vocabulary_size, dropout=0.1)

    def training_step(self, batch):
        loss = loss_fn(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", loss_fn(self.net(batch[0]), batch[1]), sync_dist=True)

    def on_train_epoch_end(self):
        loss = self.trainer.callback_metrics["val_loss"]
        self.print(f"step {self.global_step}  val_loss {loss:.4f}")

    def configure_optimizers(self):
        adam = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        schedule = torch.optim.lr_scheduler.ExponentialLR(adam, 0.9)
        return {"optimizer": adam, "lr_scheduler": schedule}


L.seed_everything(0)  # it also seeds the order of the samples
text = CharDataset(load_text(args.text))
starts = range(0, len(text), CONTEXT)
cut = len(starts) * 19 // 20
training = DataLoader(Subset(text, starts[:cut]), batch_size=8, shuffle=True)
held_out = DataLoader(Subset(text, starts[cut:]), batch_size=32)

saver = ModelCheckpoint(f"{args.out}/checkpoints", monitor="val_loss", save_last=True)
trainer = L.Trainer(
    strategy=Strategy(),
    accumulate_grad_batches=6,  # of the whole job: three replicas take two each
    gradient_clip_val=1.0,
    max_epochs=args.epochs,
    callbacks=[saver, EarlyStopping("val_loss")],
    logger=CSVLogger(args.out),
    log_every_n_steps=10,
    enable_progress_bar=False,
)
trainer.fit(LanguageModel(text.vocabulary_size), training, held_out, ckpt_path="last")
if trainer.is_global_zero:
    print(f"the best model is {saver.best_model_path}")
