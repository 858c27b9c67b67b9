"""The kernels. They work on raw addresses and check nothing.

A result has the same bits whatever tile, item or thread computes it: a lane is one output, it is
summed in a fixed order, and there are no scalar tails.
"""
