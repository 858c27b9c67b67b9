"""RoBERTa, XLM-RoBERTa and CamemBERT: BERT with positions counted from the padding id."""

from dataclasses import replace

import numpy as np

from dunnock.models.families import bert
from dunnock.models.loading.family import Family
from dunnock.models.loading.names import SETTING_NAMES
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.settings import Settings
from dunnock.models.loading.weights import Weights
from dunnock.models.network import Network
from dunnock.models.ops import Heads


def read_padded(reader: Reader, family: str, heads: list[Heads], padding: int) -> Network:
    """The padding token has the row of its id among the positions, and the others follow it."""
    settings, embedding = reader.settings, reader.embedding(positions=True)
    if padding + 1 >= reader.length:
        raise settings.stored.bad("pad_token_id", "less than the number of positions")
    *types, (positions, _) = embedding.added
    rows = np.arange(padding, reader.length)
    embedding = replace(embedding, added=(*types, (positions.picked(rows), "ranks")))
    reader.weights.export_rows("position_embd.weight", rows[1:])
    reader.length = len(rows) - 1
    return replace(bert.read_encoder(reader, family, heads, embedding), padding=padding)


def _build(settings: Settings, weights: Weights) -> Network:
    reader = Reader(settings, weights, bert.VARIANT)
    padding = settings.stored.count("pad_token_id", 1, least=0)
    return read_padded(reader, "bert", reader.heads(), padding)


TENSORS = replace(
    bert.TENSORS.with_stems(
        {"cls": "classifier.dense", "cls.output": "classifier.out_proj|classifier"}
    ),
    prefixes=("roberta.",),
    unused=r"embeddings\.(position|token_type)_ids$|pooler\.|lm_head\.",
)
_MODEL_TYPES = dict.fromkeys(("roberta", "xlm-roberta", "camembert"), bert.DEFAULTS)
ROBERTA = Family("bert", _MODEL_TYPES, SETTING_NAMES, TENSORS, _build)
