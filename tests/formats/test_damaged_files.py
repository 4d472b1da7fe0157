"""Any damage to a file gives a `ValueError` that names it, or a store that collates."""

import json
import random
import tracemalloc
import zlib

import pytest
import schemas
import scipy.sparse
import torch
from layouts import LAYOUTS
from oracle import assert_same

import fastbatch
from examples.data import random_graphs
from fastbatch.formats import header

pytest.importorskip("safetensors")
ODD = [
    -1,
    0,
    1,
    2,
    3,
    7,
    64,
    2**31,
    2**40,
    2**62,
    2**63,
    -(2**63),
    1.5,
    None,
    "",
    "int8",
    [],
    [0],
    {},
    True,
]


class File:
    """A saved store in pieces. It builds files with right checksums, to try the other checks."""

    def __init__(self, whole):
        end = 8 + int.from_bytes(whole[:8], "little")
        self.tensors, self.data = json.loads(whole[8:end]), bytearray(whole[end:])
        self.header = json.loads(self.tensors.pop("__metadata__")["fastbatch"])

    def put(self, name, index, value):
        start = self.tensors[name]["data_offsets"][0] + 8 * index
        self.data[start : start + 8] = (value % 2**64).to_bytes(8, "little")
        self.header["checksums"][name] = zlib.crc32(
            self.data[slice(*self.tensors[name]["data_offsets"])]
        )

    def build(self):
        text = json.dumps(
            {"__metadata__": {"fastbatch": header.signed(self.header)}, **self.tensors}
        )
        text += " " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text.encode() + self.data


@pytest.fixture
def path(tmp_path):
    fastbatch.pack(random_graphs(3, nodes=3)).save(tmp_path / "damaged.safetensors")
    return tmp_path / "damaged.safetensors"


def edited(edit):
    def damage(whole):
        file = File(whole)
        edit(file)
        return file.build()

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda whole: b"", "header"),
        (lambda whole: whole[:100], "header"),
        (lambda whole: whole[:-1], "header"),
        (lambda whole: (2**40).to_bytes(8, "little") + whole[8:], "header"),
        (lambda whole: whole.replace(b"edge_index", b"edge_indey"), "header is corrupt"),
        (lambda whole: whole.replace(b"fastbatch", b"slowbatch"), "not a saved store"),
        (edited(lambda f: f.header.update(format=3, tree=None)), "format 3.*Upgrade"),
        (edited(lambda f: f.tensors["column.0"].update(shape=[2**40])), "header"),
        (edited(lambda f: f.header["columns"][0].update(offset=1)), "x points outside its data"),
        (edited(lambda f: f.header["columns"][2].update(stride=2**40)), "y points outside"),
        (edited(lambda f: f.put("offsets", 2, 2**40)), "do not rise"),
        (edited(lambda f: f.put("offsets", 6, 2**40)), "offsets of x point outside"),
        (edited(lambda f: f.header["checksums"].update(offsets=0)), "checksum of offsets"),
    ],
)
def test_damage_is_named(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=rf"damaged\.safetensors.*{message}"):
        fastbatch.load(path)


def test_damaged_data_are_refused(path):
    whole = bytearray(path.read_bytes())
    whole[-1] ^= 1
    path.write_bytes(whole)
    with pytest.raises(ValueError, match=r"damaged\.safetensors.*checksum of column"):
        fastbatch.load(path)
    with pytest.raises(ValueError, match=r"Shard .*damaged\.safetensors.*checksum"):
        list(fastbatch.ShardLoader([path], 2))


LONG, WIDE = {"range": [0, 10**6, 1]}, {"tensor": ["uint8", [10**6, 0], ""]}


@pytest.mark.parametrize(
    "value",
    [
        *({tag: LONG} for tag in ("tuple", "set", "Size", "complex", "coo", "compressed")),
        {"tuple": WIDE},
        {"dict": [LONG]},
        {"coo": [[LONG], LONG, [1], True]},
        {"tensor": ["uint8", [10**8, [0]], ""]},
    ],
)
def test_a_few_bytes_of_a_header_take_little_memory(path, value):
    path.write_bytes(
        edited(lambda f: f.header["objects"].append({"value": value}))(path.read_bytes())
    )
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"damaged\.safetensors"):
            fastbatch.load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_load_makes_no_batch_that_is_far_larger_than_the_file(path):
    fastbatch.pack(scipy.sparse.csr_array((2, 2**26), dtype="float32")).save(path)
    with torch.profiler.profile(profile_memory=True) as profile:
        assert len(fastbatch.load(path)) == 2
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 2**20


def test_a_header_past_the_limits_is_neither_read_nor_written(path, monkeypatch):
    with path.open("wb") as file:
        file.write((2**26 + 1).to_bytes(8, "little"))
        file.truncate(2**27)
    with pytest.raises(ValueError, match="67,108,865 bytes, and the limit is 67,108,864"):
        fastbatch.load(path)
    path.write_bytes((2**22 + 1).to_bytes(8, "little") + b"[" * (2**22 + 1))
    with pytest.raises(ValueError, match="4,194,305 items, and the limit is 4,194,304"):
        fastbatch.load(path)
    monkeypatch.setattr(header, "MAX_ITEMS", 500)
    columns = torch.rand(50, 3)
    with pytest.raises(ValueError, match=r"Cannot save.*limit is 500\. Join columns"):
        fastbatch.pack(tuple(columns)).save(path)
    fastbatch.pack(columns.T).save(path)
    assert_same(fastbatch.load(path).collate(range(3)), columns.T.contiguous())


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        fastbatch.load(tmp_path / "absent")
    with pytest.raises(IsADirectoryError, match=tmp_path.name):
        fastbatch.load(tmp_path)


def leaves(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from leaves(value[key])


def mutated(whole, rng):
    """Return the file with one fault, and whether its checksums were made to fit."""
    kind = rng.choice(["bit", "bytes", "cut", "header", "header", "header", "tensors", "offsets"])
    if kind in ("bit", "bytes", "cut"):
        at = rng.randrange(len(whole))
        new = {"bit": bytes([whole[at] ^ 1 << rng.randrange(8)]), "bytes": rng.randbytes(8)}.get(
            kind
        )
        return whole[:at] + (new + whole[at + len(new) :] if new else b""), False
    file = File(whole)
    integers = [n for n, t in file.tensors.items() if t["dtype"] == "I64" and all(t["shape"])]
    if kind == "offsets" and integers:
        name = rng.choice(integers)
        index = rng.randrange(torch.Size(file.tensors[name]["shape"]).numel())
        file.put(name, index, rng.choice([n for n in ODD if type(n) is int]))
        return file.build(), True
    if kind == "tensors":
        parent, key = rng.choice(list(leaves(file.tensors)))
    else:  # the columns most of all, since they are what the kernels trust
        part = file.header["columns"] if rng.random() < 0.5 else None
        parent, key = rng.choice(list(leaves(part or file.header)))
    nudge = type(parent[key]) is int and rng.random() < 0.5
    parent[key] = parent[key] + rng.choice([-1, 1]) if nudge else rng.choice(ODD)
    return file.build(), True


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", [*range(21), 24, 28])
def test_500_mutations_crash_nothing(tmp_path, seed):
    rng, path = random.Random(seed), tmp_path / "fuzzed.safetensors"
    data, other = (schemas.dense, schemas.graphs, schemas.graphs, schemas.hetero)[seed % 4](seed)
    if seed == 0:
        data = torch.arange(99).unfold(0, 30, 1)
    if seed == 4:
        images = fastbatch.Convert(torch.ones(5, 3, dtype=torch.uint8), torch.float32, 1, 2)
        rows = [torch.ones(length, 2) for length in range(5)]
        data = images, fastbatch.Ragged(rows), fastbatch.Ragged(rows, flat=True)
    if seed == 8:
        rows = [torch.ones(length, 2) for length in range(5)]
        left = fastbatch.Ragged(rows, pad_value=-1, padding_side="left", pad_to_multiple_of=3)
        data = left, scipy.sparse.csr_array(torch.eye(5, 9).numpy())
    if seed in (20, 24):
        other = LAYOUTS["dense" if seed == 20 else "csr"]()
        data = fastbatch.pack(
            (other.pop("dataset"), fastbatch.Graphs(schemas.molecules(20), "z", ["i", "j"])),
            exclude_keys=["kj"],
            **other,
        )
    if seed == 28:  # each form of compact storage
        rows = torch.eye(5), torch.eye(5, 300).long(), torch.randn(5, 2).half().double()
        rows = *rows, torch.arange(5) * -999, torch.ones(5, 3).half()
        data = fastbatch.pack((*rows, fastbatch.Ragged(torch.eye(15).split(3))), copy=True)
    store = fastbatch.pack(data, **(other if seed % 4 else {}))
    store.subset(range(len(store))[:-20:-1]).save(path)
    whole, refused = path.read_bytes(), 0
    everything = range(len(fastbatch.load(path)))
    right = fastbatch.load(path).collate(everything)
    for _ in range(500):
        damaged, disguised = mutated(whole, rng)
        path.unlink()  # which is quicker than to cut it
        path.write_bytes(damaged)
        try:
            loaded = fastbatch.load(path)
            batch = loaded.collate(range(len(loaded))[:50])
        except ValueError as error:
            assert "fuzzed.safetensors" in str(error) or "is shifted to" in str(error)
            refused += 1
            continue
        # torch checks each index, so this shows that the C++ kernel stayed inside the data.
        indices = torch.arange(min(len(loaded), 50))
        stores = loaded, fastbatch.pack(loaded, backend="torch")
        assert_same(*(each._engine.collator.collate(indices)[0] for each in stores))
        if not disguised:
            assert_same(batch, right)
    assert 100 < refused < 500
