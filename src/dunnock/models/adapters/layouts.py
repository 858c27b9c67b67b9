"""Where an adapter's modules are among a network's linear layers.

A folder and a GGUF name their matrices differently, fuse different ones, and order some rows
differently. An adapter in either format may meet a base in either.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from dunnock.models.blocks import Attention, DeltaNet
from dunnock.models.families.qwen35 import head_orders
from dunnock.models.loading.reader import paired_rows
from dunnock.models.loading.weights import FUSED, TensorNames
from dunnock.models.network import Network
from dunnock.models.ops import Linear, Origin
from dunnock.models.registry import FAMILIES

_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")


class Layout:
    """A network's matrices as they are when none is fused, by GGUF's stems."""

    def __init__(self, network: Network) -> None:
        self.linears: dict[str, list[tuple[Linear, Origin]]] = defaultdict(list)
        for linear in network.parts(Linear):
            if linear.origin:
                self.linears[linear.origin.stem].append((linear, linear.origin))
        self.from_gguf = any(own[0][1].from_gguf for own in self.linears.values())
        # GGUF's rows and columns are these of a folder's matrix.
        self._rows: dict[str, np.ndarray] = {}
        self._columns: dict[str, tuple[np.ndarray, bool]] = {}  # and whether the base runs so
        for attention in network.parts(Attention):
            for each in (attention.query, attention.key):
                if each and each.origin and each.origin.is_paired:
                    order = paired_rows(each.origin.size, attention.heads.size)
                    self._rows[each.origin.stem] = order
        for net in network.parts(DeltaNet):
            self._tile(net)
        # A GGUF does not say which of an architecture's families it was converted from.
        kin = "granite" if network.family.startswith("granite") else network.family
        self._names = [each.tensors for each in FAMILIES if each.name.startswith(kin)]

    def shape(self, stem: str) -> tuple[int, int]:
        linear, origin = self.linears[stem][0]
        return origin.size, linear.weight.columns

    def stems(self, module: str, is_gguf: bool) -> list[str]:
        """GGUF's stems that may stand for an adapter's module, whether the network has them."""
        if is_gguf:
            return [module]
        return list(dict.fromkeys(s for names in self._names for s in _stems(names, module)))

    def places(self, stem: str) -> list[list[str]]:
        """The network's matrices that `stem` may mean: itself, or those which it fuses."""
        layer, _, kind = stem.rpartition(".")
        choices = [[stem], [f"{layer}.{part}" for part in FUSED.get(kind, ())]]
        return [each for each in choices if each and all(part in self.linears for part in each)]

    def row_order(self, stem: str, is_gguf: bool) -> np.ndarray | slice:
        """Which of an adapter's rows each row of the base's own file is."""
        return _between(self._rows.get(stem), is_gguf, self.from_gguf)

    def column_order(self, stem: str, is_gguf: bool) -> np.ndarray | slice:
        """Which of an adapter's columns each input of the network's layer is."""
        order, is_tiled = self._columns.get(stem, (None, False))
        return _between(order, is_gguf, is_tiled)

    def _tile(self, net: DeltaNet) -> None:
        heads = np.arange(net.rule.count).reshape(net.rule.key_count, -1).T.ravel()
        values, mixed = head_orders(net.rule, heads)
        orders = (net.input, mixed), (net.gate, values), (net.strength, heads), (net.decay, heads)
        self._rows |= {each.origin.stem: order for each, order in orders if each.origin}
        if origin := net.output.origin:
            self._columns[origin.stem] = values, net.rule.tiled


def _between(order: np.ndarray | None, from_gguf: bool, to_gguf: bool) -> np.ndarray | slice:
    if order is None or from_gguf == to_gguf:
        return slice(None)
    return order if to_gguf else np.argsort(order)


def _stems(names: TensorNames, module: str) -> Iterator[str]:
    plain = names.plain(f"{module}.weight")
    numbers = _NUMBER.findall(plain)[:1]
    for stem, choices in names.stems.items():
        if stem.count("{}") == len(numbers):
            stored = (f"{choice.format(*numbers)}.weight" for choice in choices.split("|"))
            if plain in map(names.plain, stored):
                yield stem.format(*numbers)
