"""A Lightning model that draws no random numbers, and writes down the samples that it gets."""

import torch

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


def model_class(package):
    class Model(package.LightningModule):
        def __init__(self, one_cycle=False):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.linspace(-1, 1, 4))
            self.one_cycle, self.seen, self.evaluated = one_cycle, [], []

        def loss(self, batch):
            return (torch.sin(batch[:, None] * self.weight) - 0.3).square().mean()

        def training_step(self, batch):
            self.seen.append([self.current_epoch, batch.tolist()])
            return self.loss(batch)

        def validation_step(self, batch):
            self.evaluated += batch.tolist()
            self.log("loss", self.loss(batch), on_step=True, sync_dist=True, batch_size=len(batch))

        def test_step(self, batch):
            self.evaluated += batch.tolist()

        def predict_step(self, batch):
            return batch

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.01)
            if not self.one_cycle:
                return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]
            steps = self.trainer.estimated_stepping_batches
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, steps)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    return Model


def saver(package, folder, hooks):
    """Return a callback that saves a checkpoint in these hooks, and lists them in `.saved`."""

    def save_in(hook):
        def save(self, trainer, model, *rest):
            path = f"{folder}/{hook}-{trainer.current_epoch}-{trainer.global_step}.ckpt"
            trainer.save_checkpoint(path)
            self.saved.append((path, len(model.seen)))

        return save

    return type("Saver", (package.Callback,), {"saved": [], **{h: save_in(h) for h in hooks}})()
