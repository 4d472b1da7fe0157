"""Sequences are padded as torch's `pad_sequence` and transformers' collators pad them."""

import copy
import json
import pickle

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pytest
import safetensors
import torch
from oracle import assert_owned, assert_same
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Subset

import fastbatch
from fastbatch import Convert, Loader, Ragged

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LENGTHS, ROWS = [3, 0, 9, 1, 5], [3, 1, 4, 0]
PADS = {"input_ids": 0, "labels": -100}


def padded(rows, value, side="right", multiple=1):
    longest = -(-max(map(len, rows)) // multiple) * multiple
    model = rows[0].new_zeros(longest, *rows[0].shape[1:])
    if side == "left":  # pad_sequence takes a side only from torch 2.5 on
        return pad_sequence([row.flip(0) for row in [*rows, model]], True, value)[:-1].flip(1)
    return pad_sequence([*rows, model], True, value)[:-1]


@pytest.mark.parametrize(
    ("dtype", "shape", "value", "side", "multiple"),
    [
        (torch.int64, (), -100, "right", 1),
        (torch.int64, (), -100, "left", 8),
        (torch.uint8, (3,), 255, "left", 1),
        (torch.bool, (), True, "right", 4),
        (torch.int16, (8,), -2, "right", 3),
        (torch.float32, (2, 2), float("-inf"), "left", 2),
        (torch.bfloat16, (), 0.1, "right", 1),
        (torch.float64, (1,), 0, "left", 16),
    ],
)
def test_ragged_pads_as_it_is_told(pack, target, dtype, shape, value, side, multiple):
    rows = [(torch.rand(n, *shape) * 9).to(dtype) for n in LENGTHS]
    ragged = Ragged(rows, pad_value=value, padding_side=side, pad_to_multiple_of=multiple)
    store, chosen = pack(ragged), [rows[i] for i in ROWS]
    batch = store.collate(ROWS)
    assert_same(list(batch), [padded(chosen, value, side, multiple), torch.tensor([1, 0, 5, 3])])
    assert_owned(batch, target["device"])
    assert_same(store[4], rows[4])
    assert store.collate([1]).padded.shape == (1, 0, *shape)


def test_the_pad_value_is_neither_converted_nor_normalized(pack):
    rows = [torch.arange(2 * n, dtype=torch.uint8).view(n, 2) for n in LENGTHS]
    ragged = Ragged(rows, pad_value=-100, padding_side="left")
    with pytest.raises(ValueError, match=r"uint8, which cannot be padded with -100.*Convert"):
        pack(ragged)
    wide = pack(Convert(ragged, torch.int64)).collate(ROWS).padded
    assert_same(wide, padded([rows[i].long() for i in ROWS], -100, "left"))
    scaled = pack(Convert(ragged, torch.float32, [1, 2], [2, 4])).collate(ROWS).padded
    moments = torch.tensor([1, 2]), torch.tensor([2, 4])
    assert_same(
        scaled, padded([(rows[i].float() - moments[0]) / moments[1] for i in ROWS], -100, "left")
    )


@pytest.mark.parametrize("side", ["left", "right"])
def test_static_shapes_files_and_shards_keep_the_padding(pack, target, side, tmp_path):
    rows = [torch.arange(n) for n in LENGTHS]
    store = pack(Ragged(rows, pad_value=-1, padding_side=side, pad_to_multiple_of=4))
    first, last = Loader(store, 3, pad=True)
    assert_same(last.data.padded, padded([rows[3], rows[4], rows[3], rows[2]], -1, side, 4)[:3])
    assert_same(fastbatch.unpad(last).padded, padded(rows[3:], -1, side))
    assert_same(store.collate([3, 4], out=first), last)
    store.save(tmp_path / "file")
    for other in fastbatch.load(tmp_path / "file"), pickle.loads(pickle.dumps(store)):
        assert_same(other.collate(ROWS), store.collate(ROWS))
    with safetensors.safe_open(tmp_path / "file", "pt") as file:
        assert json.loads(file.metadata()["fastbatch"])["format"] == 2  # which 0.1 refuses
    shards = fastbatch.ShardLoader([tmp_path / "file"] * 2, 3, **target)
    assert_same(list(shards)[1], store.collate([3, 4, 0]))


@pytest.fixture(scope="module")
def tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({"[PAD]": 0, **{str(i): i for i in range(1, 50)}}, "1")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="[PAD]"
    )


def tokenized(count=40):
    generator = np.random.default_rng(0)
    ids = [generator.integers(1, 50, int(n) + 1).tolist() for n in generator.lognormal(2, 1, count)]
    return [
        {"input_ids": each, "attention_mask": [1] * len(each), "labels": each[::-1]} for each in ids
    ]


def columns_of(samples):
    return {key: [sample[key] for sample in samples] for key in samples[0]}


def shuffled_back(samples):
    order = np.random.default_rng(0).permutation(len(samples))
    return datasets.Dataset.from_list([samples[i] for i in order]).select(order.argsort())


FORMS = {
    "dicts": list,
    "dicts of tensors": lambda samples: [
        {k: torch.tensor(v) for k, v in s.items()} for s in samples
    ],
    "a dataset": lambda samples: torch.utils.data.ConcatDataset([samples[:9], samples[9:]]),
    "columns": columns_of,
    "Hugging Face": datasets.Dataset.from_list,
    "shuffled, as torch": lambda samples: shuffled_back(samples).with_format("torch"),
    "as NumPy": lambda samples: datasets.Dataset.from_list(samples).with_format("numpy"),
    "its columns": lambda samples: {k: shuffled_back(samples)[k] for k in samples[0]},
    "pandas": pd.DataFrame,
    "a subset of polars": lambda samples: Subset(
        pl.DataFrame(samples[::-1]), range(len(samples))[::-1]
    ),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(("side", "multiple"), [("right", None), ("left", 8)])
def test_batches_are_those_of_transformers_collator(form, side, multiple, tokenizer):
    from transformers import DataCollatorForTokenClassification

    samples, tokenizer.padding_side = tokenized(), side
    collator = DataCollatorForTokenClassification(tokenizer, pad_to_multiple_of=multiple)
    options = {"padding_side": side, "pad_to_multiple_of": multiple, "group_by_length": True}
    loader = Loader(form(samples), 6, True, pad_values=PADS, **options)
    indices = list(loader.batch_sampler)
    loader.set_epoch(0)
    for batch, rows in zip(loader, indices, strict=True):
        assert_same(batch, dict(collator([samples[i] for i in rows])))


@pytest.mark.parametrize("form", ["dicts", "columns", "Hugging Face"])
@pytest.mark.parametrize("label", [3, 0.5, [1.0, 0.0]], ids=["class", "score", "several"])
def test_labels_of_whole_samples_and_a_mask_that_is_asked_for(form, label, tokenizer):
    from transformers import DataCollatorWithPadding

    samples = [{"input_ids": sample["input_ids"], "labels": label} for sample in tokenized(5)]
    tokenizer.padding_side = "right"
    store = fastbatch.pack(FORMS[form](samples), pad_values={"input_ids": 0, "attention_mask": 0})
    expected = DataCollatorWithPadding(tokenizer)([samples[i] for i in ROWS])
    assert_same(store.collate(ROWS), dict(expected))


def test_a_transformers_model_trains_the_same(tokenizer):
    from transformers import DataCollatorForSeq2Seq, GPT2Config, GPT2LMHeadModel

    def trained(batches):
        torch.manual_seed(0)
        sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 1, "eos_token_id": 1}
        model = GPT2LMHeadModel(GPT2Config(vocab_size=50, **sizes))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in batches:
            optimizer.zero_grad()
            model(**batch).loss.backward()
            optimizer.step()
        return dict(model.state_dict())

    data, tokenizer.padding_side = datasets.Dataset.from_list(tokenized(12)), "right"
    stock = torch.utils.data.DataLoader(data, 4, collate_fn=DataCollatorForSeq2Seq(tokenizer))
    assert_same(trained(list(Loader(data, 4, pad_values=PADS))), trained(list(stock)))


def test_other_ways_to_hold_tokens():
    rows = [np.arange(n, dtype=np.uint16) for n in LENGTHS]
    expected = padded([torch.arange(LENGTHS[i]) for i in ROWS], -100)
    small = fastbatch.pack({"labels": Convert(rows, torch.int64)}, pad_values={"labels": -100})
    assert_same(small.collate(ROWS), {"labels": expected})
    pairs = [({"labels": list(range(n)), "text": str(n)}, n) for n in LENGTHS]
    batch, _ = fastbatch.pack(pairs, pad_values={"labels": -100}).collate(ROWS)
    assert_same(batch, {"labels": expected, "text": [*"1053"]})
    even = fastbatch.pack({"ids": torch.ones(2, 3)}, pad_values={"ids": 2}, pad_to_multiple_of=4)
    assert even.collate([0])["ids"].tolist() == [[1, 1, 1, 2]]
    shards = fastbatch.ShardLoader(
        [pairs[:2], pairs[2:]], 5, load=list, pad_values={"labels": -100}
    )
    assert_same(next(iter(shards))[0]["labels"][ROWS, :5], expected)
    assert list(Loader([], 2, pad_values=PADS, max_tokens=9, group_by_length=True)) == []


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        ([{"a": [1]}], {"pad_values": {"b": 0}}, ValueError, r"key 'b'.*only \['a'\]"),
        ([([1], 2)], {"pad_values": {"a": 0}}, ValueError, "no keys.*Ragged"),
        ([{"a": [1]}], {"pad_values": ["a"]}, TypeError, "must be a dict"),
        ([{"a": [1]}], {"pad_values": {"a": None}}, TypeError, "eos_token_id"),
        ([{"a": [1]}], {"pad_values": {"a": 0.5}}, ValueError, "cannot be padded with 0.5"),
        ([{"a": [1]}], {"pad_values": {"a": 0}, "padding_side": "end"}, ValueError, "left"),
        ([{"a": [1]}], {"pad_to_multiple_of": 8}, ValueError, "for the keys in pad_values"),
        ([{"a": [1]}, {"a": [1, 2]}], {}, ValueError, r"data\['a'\].*sample 1.*pad_values="),
        (
            [{"a": [1], "b": [1]}, {"a": [1], "b": []}],
            {"pad_values": {"a": 0}},
            ValueError,
            r"data\['b'\].*pad_values=",
        ),
        (
            [{"a": [1]}, {"a": None}],
            {"pad_values": {"a": 0}},
            TypeError,
            r"data\['a'\] of sample 1",
        ),
        ({"a": Ragged([[1]])}, {"pad_values": {"a": 0}}, TypeError, "cannot pad.*Ragged"),
        (fastbatch.pack([{"a": [1]}]), {"pad_values": {"a": 0}}, ValueError, "not with its store"),
    ],
)
def test_mistakes_are_named(data, options, error, message):
    with pytest.raises(error, match=message):
        fastbatch.pack(data, **options)


def test_the_mask_that_is_made_is_that_of_the_inputs():
    samples = [{"labels": [7, 8, 9], "input_ids": [1]}, {"labels": [7], "input_ids": [1, 2]}]
    store = fastbatch.pack(
        samples, pad_values={"labels": -100, "input_ids": 0, "attention_mask": 0}
    )
    assert store.collate([0, 1])["attention_mask"].tolist() == [[1, 0], [1, 1]]


def test_narrow_columns_of_a_table_are_widened_as_by_the_collator(tokenizer):
    from transformers import DataCollatorWithPadding

    samples = [{**sample, "labels": 0.5} for sample in tokenized(5)]
    data, tokenizer.padding_side = datasets.Dataset.from_list(samples), "right"
    assert str(data.data.table["attention_mask"].type.value_type) == "int8"
    expected = dict(DataCollatorWithPadding(tokenizer)([samples[i] for i in ROWS]))
    for table in data.to_pandas(), data.to_polars(), data.data.table:
        assert_same(fastbatch.pack(table, pad_values={"input_ids": 0}).collate(ROWS), expected)
    kept = {"ids": Convert([torch.ones(2, dtype=torch.int32)], torch.int32)}
    assert fastbatch.pack(kept, pad_values={"ids": 0}).collate([0])["ids"].dtype == torch.int32


def test_a_column_of_words_is_to_be_removed():
    data = datasets.Dataset.from_dict({"input_ids": [[1, 2], [3]], "tokens": [["a", "b"], ["c"]]})
    with pytest.raises(ValueError, match=r"data\['tokens'\].*so remove this one"):
        Loader(data, 2, pad_values={"input_ids": 0})
    assert len(list(Loader(data.remove_columns("tokens"), 2, pad_values={"input_ids": 0}))) == 1


def test_pad_values_take_columns_of_strings_too():
    batch = next(
        iter(Loader({"ids": [[1], [2, 3]], "text": ["a", "b c"]}, 2, pad_values={"ids": 0}))
    )
    assert_same(batch, {"ids": torch.tensor([[1, 0], [2, 3]]), "text": ["a", "b c"]})


def test_a_batch_moves_by_to_and_is_a_dict_in_all_else(tmp_path):
    from accelerate.utils import send_to_device
    from lightning.fabric.utilities import move_data_to_device

    samples = [{"ids": [7] * n, "text": "a", "more": {"y": (n, "b")}} for n in (1, 3)]
    store = fastbatch.pack(samples, pad_values={"ids": 0})
    store.save(tmp_path / "file")
    torch.save(batch := store.collate([0, 1]), tmp_path / "batch")
    for each in (
        batch,
        batch.copy(),
        copy.copy(batch),
        pickle.loads(pickle.dumps(batch)),
        torch.load(tmp_path / "batch", weights_only=True),
        fastbatch.load(tmp_path / "file").collate([0, 1]),
        next(iter(Loader(store, 2, pad=True))).data,
    ):
        assert isinstance(each, dict)
        assert_same(each, batch)
        for moved in (
            each.to("meta"),
            send_to_device(each, "meta"),
            move_data_to_device(each, "meta"),
        ):
            assert moved["ids"].is_meta and moved["more"]["y"][0].is_meta
            assert moved["text"] == ["a", "a"] and not each["ids"].is_meta


def test_torchs_transformations_open_a_batch():
    batch = fastbatch.pack([{"ids": [1]}, {"ids": [2, 3]}], pad_values={"ids": 0}).collate([0, 1])
    assert torch.vmap(lambda row: row["ids"].sum())(batch).tolist() == [1, 5]
    step = torch.compile(lambda batch: batch["ids"].sum(1), backend="eager", fullgraph=True)
    assert step(batch).tolist() == [1, 5]


@pytest.mark.parametrize("form", ["dicts", "columns", "Hugging Face", "as NumPy", "pandas"])
@pytest.mark.parametrize("even", [False, True])
@pytest.mark.parametrize(("side", "multiple"), [("right", None), ("left", 4)])
def test_choices_are_padded_as_by_transformers_collator(form, even, side, multiple, tokenizer):
    from transformers import DataCollatorForMultipleChoice

    ids = [[i + 1] * (3 if even else n) for i, n in enumerate([2, 3, 1, 5, 2, 2])]
    samples = [{"input_ids": ids[i : i + 2], "labels": i % 3} for i in (0, 2, 4)]
    tokenizer.padding_side, padding = side, {"padding_side": side, "pad_to_multiple_of": multiple}
    collator = DataCollatorForMultipleChoice(tokenizer, pad_to_multiple_of=multiple)
    pads = {"input_ids": 0, "attention_mask": 0}
    store = fastbatch.pack(FORMS[form](samples), pad_values=pads, **padding)
    for rows in [2, 0], [1, 0]:
        expected = collator([dict(samples[i]) for i in rows])
        assert_same(dict(store.collate(rows)), {key: expected[key] for key in store.collate(rows)})
    assert set(store.collate([0])) == set(expected)
    assert_owned(store.collate([0]), "cpu")


def test_choices_in_files_shards_and_static_shapes(tmp_path):
    samples = [{"ids": [[1], [2, 3]]}, {"ids": [[4], [5]]}]
    store = fastbatch.pack(samples, pad_values={"ids": -1})
    store.save(tmp_path / "file")
    across = next(iter(fastbatch.ShardLoader([tmp_path / "file"] * 2, 3)))
    assert_same(across, store.collate([0, 1, 0]))
    assert list(Loader(store, 1, pad=True))[1].data["ids"].tolist() == [[[4, -1], [5, -1]]]
    with pytest.raises(ValueError, match=r"data\['ids'\].*sample 2.*as many choices"):
        fastbatch.pack([*samples, {"ids": [[6]]}], pad_values={"ids": 0})
    vectors = [{"input_ids": [[1, 2]] * n} for n in (1, 2)]
    with pytest.raises(ValueError, match=r"nested lists.*Put one in the data"):
        fastbatch.pack(vectors, pad_values={"input_ids": 0, "attention_mask": 0})
    vectors = [{**each, "attention_mask": [1] * len(each["input_ids"])} for each in vectors]
    batch = fastbatch.pack(vectors, pad_values={"input_ids": 0}).collate([0, 1])
    assert batch["attention_mask"].tolist() == [[1, 0], [1, 1]]
