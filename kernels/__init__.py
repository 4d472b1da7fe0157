"""The two kernels, sample and collate, on three backends that give the same bits.

This package knows columns and pointers, and imports nothing from the rest of fastbatch.
"""
