"""A user's own classes and functions. Old pickles name them, so none may move or change."""

import torch

import fastbatch


class Counting:
    """Attributes of its own, some under names that a library might also think of."""

    def __init__(self, *arguments, **options):
        self.note = "set before __init__"
        super().__init__(*arguments, **options)
        self.served, self.epochs, self._cache = 0, 90, {"mine": [1, 2]}

    def __iter__(self):
        for batch in super().__iter__():
            self.served += 1
            yield batch

    def own(self):
        return [self.note, self.served, self.epochs, self._cache]


class MyLoader(Counting, fastbatch.Loader):
    pass


class MySampler(Counting, fastbatch.Sampler):
    pass


class MyShardLoader(Counting, fastbatch.ShardLoader):
    pass


class MyRandomSampler(Counting, fastbatch.RandomSampler):
    pass


class MyDistributedSampler(Counting, fastbatch.DistributedSampler):
    pass


class SavingLoader(MyLoader):
    """It adds to its state, and leaves out of its pickle what it can make again."""

    def state_dict(self):
        return {**super().state_dict(), "served": self.served}

    def load_state_dict(self, state):
        super().load_state_dict({key: state[key] for key in state if key != "served"})
        self.served = state["served"]

    def __getstate__(self):
        return {**super().__getstate__(), "_cache": None}

    def __setstate__(self, state):
        super().__setstate__({**state, "_cache": {"mine": "made again"}})


class Rotating:
    """A sampler with a state of its own. Each epoch starts one sample later."""

    def __init__(self, n):
        self.n, self.given = n, 0

    def __len__(self):
        return self.n

    def __iter__(self):
        epoch, start = divmod(self.given, self.n)
        for position in range(start, self.n):
            self.given += 1
            yield (epoch + position) % self.n

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


@fastbatch.deterministic
class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return torch.tensor([index**2]), index


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return x * self.factor


def noisy(x):
    return x + torch.randint(1000, ())


def __getattr__(name):
    """`MyDataModule` is made on first use, since it needs Lightning."""
    if name != "MyDataModule":
        raise AttributeError(name)

    class MyDataModule(fastbatch.lightning.DataModule):
        def __init__(self, n, **options):
            super().__init__(torch.arange(n), torch.arange(3), **options)
            self.note, self._cache = n, {"mine": [1, 2]}

        def own(self):
            return [self.note, self._cache]

    MyDataModule.__qualname__ = name
    return globals().setdefault(name, MyDataModule)
