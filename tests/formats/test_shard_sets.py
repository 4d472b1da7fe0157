"""`save_shards(overwrite=True)` leaves one whole set, whenever it is cut short."""

import itertools
import os
import random
import signal
import stat
import time
import warnings

import pytest
import torch

import fastbatch
from fastbatch.formats import folders

pytest.importorskip("safetensors")
pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]
OLD, MAX_BYTES = torch.arange(600), 2_400
NEW = {"as many": -OLD, "more": -torch.arange(900), "fewer": -torch.arange(300)}


def trained_on(folder):
    """By the advice in ShardLoader's message."""
    paths = sorted(folder.glob("*.safetensors"))
    return torch.cat(list(fastbatch.ShardLoader(paths, 1_000, prefetch=0))).tolist()


def in_child(work):
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return child


def signal_at(step, number):
    """From now on, the process gets a signal just after so many changes to folders."""
    steps = itertools.count()

    def counted(function):
        def call(*arguments, **options):
            function(*arguments, **options)
            if next(steps) == step:
                os.kill(os.getpid(), number)

        return call

    for module, name in ((os, "replace"), (os, "unlink"), (os, "link"), (folders, "_swap")):
        setattr(module, name, counted(getattr(module, name)))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill"])
@pytest.mark.parametrize("swaps", [True, False], ids=["files alone", "beside a folder"])
@pytest.mark.parametrize("new", NEW)
def test_a_stop_at_every_step_leaves_one_whole_set(tmp_path, new, swaps, number):
    folder, seen = tmp_path / "shards", []
    (notes := folder / ("notes.txt" if swaps else "logs/notes.txt")).parent.mkdir(parents=True)
    notes.write_text("kept")
    old, store = fastbatch.pack(OLD), fastbatch.pack(NEW[new])
    for step in itertools.count():
        old.save_shards(folder, MAX_BYTES, overwrite=True)  # over whatever the last stop has left
        assert trained_on(folder) == OLD.tolist()

        def work(step=step):
            signal_at(step, number)
            store.save_shards(folder, MAX_BYTES, overwrite=True)

        finished = os.waitpid(in_child(work), 0)[1] == 0
        with warnings.catch_warnings():
            leftovers = number == signal.SIGKILL and not swaps
            warnings.filterwarnings("ignore" if leftovers else "error", "A save_shards")
            seen.append(trained_on(folder))
        assert seen[-1] in (OLD.tolist(), NEW[new].tolist())
        assert notes.read_text() == "kept"
        if finished:
            break
    assert (seen[0], seen[-1]) == (OLD.tolist(), NEW[new].tolist())


@pytest.mark.slow
def test_200_stops_at_random_moments_each_leave_one_whole_set(tmp_path):
    rng, stores = random.Random(0), [fastbatch.pack(data) for data in (OLD, *NEW.values())]
    wholes, folder = [data.tolist() for data in (OLD, *NEW.values())], tmp_path / "shards"
    stores[0].save_shards(folder, MAX_BYTES)

    def work():
        for store in itertools.cycle(stores):
            store.save_shards(folder, MAX_BYTES, overwrite=True)

    for number in (signal.SIGINT, signal.SIGKILL) * 100:
        child = in_child(work)
        time.sleep(rng.uniform(0.01, 0.08))
        os.kill(child, number)
        time.sleep(0.01 * (number == signal.SIGINT))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "A save_shards")
            assert trained_on(folder) in wholes


def test_the_folder_stays_the_same_folder_with_nothing_beside_it(tmp_path, monkeypatch):
    (folder := tmp_path / "shards").mkdir(0o750)
    monkeypatch.chdir(folder)
    before = folder.stat()
    for data in (OLD, NEW["fewer"]):
        paths = fastbatch.pack(data).save_shards(".", MAX_BYTES, overwrite=True)
    assert (folder.stat().st_ino, folder.stat().st_mode) == (before.st_ino, before.st_mode)
    assert os.listdir(tmp_path) == ["shards"]
    assert sorted(os.listdir()) == list(map(str, paths))


def test_a_part_of_a_set_is_used_only_on_purpose(tmp_path):
    *paths, last = fastbatch.pack(OLD).save_shards(tmp_path, MAX_BYTES)
    expected = f"Expected {len(paths) + 1} shards .* but got {len(paths)}"
    with pytest.raises(ValueError, match=f"{expected}.*partial=True"):
        fastbatch.ShardLoader(paths, 1)
    last.unlink()
    with pytest.raises(ValueError, match=f"{expected}, and only {len(paths)} are there"):
        trained_on(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (batch,) = fastbatch.ShardLoader(paths, 1_000, partial=True)
    assert batch.tolist() == OLD[: sum(len(fastbatch.load(path)) for path in paths)].tolist()


def test_a_rename_is_followed_by_a_sync_of_its_folder(tmp_path, monkeypatch):
    events, replace, fsync = [], os.replace, os.fsync

    def renamed(source, target):
        replace(source, target)
        events.append(("rename", os.stat(os.path.dirname(target)).st_ino))

    def synced(descriptor):
        fsync(descriptor)
        events.append(("sync", os.fstat(descriptor).st_ino))

    monkeypatch.setattr(os, "replace", renamed)
    monkeypatch.setattr(os, "fsync", synced)
    store, inode = fastbatch.pack(OLD), tmp_path.stat().st_ino
    for save in (
        lambda: store.save(tmp_path / "a"),
        lambda: store.save_shards(tmp_path, MAX_BYTES),
    ):
        save()
        assert [kind for kind, folder in events if folder == inode][-2:] == ["rename", "sync"]


def test_save_replaces_only_a_regular_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (tmp_path / "link").symlink_to(pipe)
    for path in (pipe, tmp_path / "link"):
        with pytest.raises(FileExistsError, match=f"{path} is not a regular file"):
            fastbatch.pack(OLD).save(path)
    assert stat.S_ISFIFO(pipe.stat().st_mode)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    store = fastbatch.pack(OLD)
    (path,) = store.save_shards("~/shards")
    store.save("~/whole")
    assert (os.listdir(), path.parent) == (["home"], tmp_path / "home" / "shards")
    assert len(fastbatch.load("~/whole")) == len(
        fastbatch.ShardLoader([f"~/shards/{path.name}"], 1)
    )


def test_what_others_write_in_the_folder_meanwhile_is_kept(tmp_path, monkeypatch):
    (folder := tmp_path / "set").mkdir()
    (folder / "latest").write_text("none")
    replace, notes = os.replace, []

    def then_write(*paths):
        replace(*paths)
        if str(paths[1]).endswith(".safetensors"):
            notes.append(folder / f"note {len(notes)}")
            for path in notes[-1], folder / "draft":
                path.write_text(notes[-1].name)
            replace(folder / "draft", folder / "latest")

    monkeypatch.setattr(os, "replace", then_write)
    for _ in range(2):
        fastbatch.pack(torch.arange(1000)).save_shards(folder, 4000, overwrite=True)
    assert len(notes) > 4 and all(path.read_text() == path.name for path in notes)
    assert (folder / "latest").read_text() == notes[-1].name
    assert os.listdir(tmp_path) == ["set"]
