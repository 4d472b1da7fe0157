"""One rank under Lightning. The first run is killed in its second epoch; the next resumes it."""

import sys
from pathlib import Path

import lightning.pytorch as L
import torch
from launch import report
from recording import QUIET, model_class, saver

import fastbatch
from fastbatch.integrations.lightning.datamodule import DataModule

folder, count = Path(sys.argv[1]), int(sys.argv[2])
rows, checkpoint, seen = torch.arange(47), folder / "killed.ckpt", {}


class Killer(L.Callback):
    def on_train_batch_end(self, trainer, model, outputs, batch, step):
        if (trainer.current_epoch, step) == (1, 3):
            trainer.save_checkpoint(checkpoint)
            report(folder, {**seen, "run": {"seen": model.seen}}, kill=True)


def fit(data, path=None, callbacks=()):
    trainer = L.Trainer(
        **QUIET, devices=count, strategy="ddp", max_epochs=3, callbacks=list(callbacks)
    )
    torch.manual_seed(trainer.global_rank + 10 * len(seen))
    model = model_class(L)()
    trainer.fit(model, data(), ckpt_path=path)
    return {"seen": model.seen, "evaluated": model.evaluated, "weight": model.weight.tolist()}


def module():
    return DataModule(lambda: rows, rows[:13], batch_size=4, eval_batch_size=2)


def plain():
    return fastbatch.Loader(rows, 4, True, distributed=True)


def shards():
    parts = {"load": rows.split([40, 7]).__getitem__, "lengths": [40, 7], "distributed": True}
    return DataModule(fastbatch.ShardLoader(range(2), 4, True, **parts))


for name, data in (("plain", plain), ("module", module), ("shards", shards)):
    callback = saver(L, folder / name, ["on_train_batch_end"])
    seen[name] = fit(data, callbacks=[callback])
    seen[f"{name}, resumed"] = fit(data, callback.saved[6][0])
seen["tiny"] = fit(lambda: DataModule(rows[:1], rows[:1], batch_size=4, eval_uneven="pad"))
seen["singly"] = fit(lambda: DataModule(rows[:2], rows[:5], batch_size=1, eval_uneven="pad"))
resumes = checkpoint.exists()
seen["run"] = fit(module, checkpoint if resumes else None, [] if resumes else [Killer()])
report(folder, seen)
