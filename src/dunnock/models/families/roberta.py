"""RoBERTa, XLM-RoBERTa and CamemBERT: BERT with positions counted from the padding id."""

from dataclasses import replace

from dunnock.models.families.bert import BERT, DEFAULTS
from dunnock.models.loading.reader import Reader
from dunnock.models.network import Network


def _build(reader: Reader) -> Network:
    padding = reader.settings.count("pad_token_id", 1, least=0)
    heads, embedding = reader.heads(), reader.embedding(padding=padding)
    return replace(reader.network(reader.layers(heads), embedding), padding=padding)


_TENSORS = BERT.tensors.with_stems(
    {"cls": "classifier.dense", "cls.output": "classifier.out_proj|classifier"},
    prefixes=("roberta.",),
    unused=r"embeddings\.(position|token_type)_ids$|pooler\.|lm_head\.",
)
_MODEL_TYPES = dict.fromkeys(("roberta", "xlm-roberta", "camembert"), DEFAULTS)
ROBERTA = replace(BERT, model_types=_MODEL_TYPES, build=_build, tensors=_TENSORS)
