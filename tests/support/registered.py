"""Runs a script with and without `register`, and requires the same of both."""

import warnings

import torch
from oracle import assert_same

import fastbatch


def run(script):
    """Return what the script returns, the next random number, and our warnings."""
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = script(), torch.rand(1)
    messages = [str(warning.message) for warning in caught]
    return result, [m for m in messages if "fastbatch" in m or " collates " in m]


def compare(script, register=fastbatch.pyg.register, **options):
    """Return the warnings of the registered run."""
    stock, _ = run(script)
    with register(**options):
        ours, messages = run(script)
    assert_same(ours, stock)
    return messages


def compare_torch(script, **options):
    return compare(script, fastbatch.register, **options)
