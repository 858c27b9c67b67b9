"""Triton kernels, each beside the function that launches it.

A launch depends on shapes alone, never on a tensor's values, so a graph can replay it. Arguments
in capitals are fixed when a kernel is compiled. `tl.arange` spans a power of two, so a tile is
often wider than its data, and masked.
"""
