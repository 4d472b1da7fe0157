"""One rank of a run under Fabric or Accelerate. It writes down the samples that it saw."""

import sys

import torch
from launch import report

import fastbatch
from examples.data import random_graphs
from examples.models import GIN

folder, framework = sys.argv[1:]
graphs = random_graphs(48, nodes=4)
for i, graph in enumerate(graphs):
    graph.number = i
loader, model = fastbatch.pack(graphs).dataloader(8, shuffle=True), GIN(16, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
if framework == "lightning":
    import lightning

    runner = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    runner.launch()
    (model, optimizer), loader = runner.setup(model, optimizer), runner.setup_dataloaders(loader)
else:
    import accelerate

    runner = accelerate.Accelerator(cpu=True)
    model, optimizer, loader = runner.prepare(model, optimizer, loader)

seen = {"before": next(model.parameters()).tolist(), "epochs": [[], []]}
for numbers in seen["epochs"]:
    for batch in loader:
        optimizer.zero_grad()
        runner.backward(torch.nn.functional.cross_entropy(model(batch), batch.y))
        optimizer.step()
        numbers += batch.number.tolist()
seen["after"] = next(model.parameters()).tolist()
report(folder, seen)
