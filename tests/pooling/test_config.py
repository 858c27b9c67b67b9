import dataclasses

import pytest

from dunnock import PoolerConfig
from dunnock.errors import InvalidRequest
from dunnock.pooling.config import read_config


def test_shorthand_and_older_names():
    assert PoolerConfig(pooling_type="mean") == PoolerConfig(seq_pooling_type="MEAN")
    assert PoolerConfig(pooling_type="STEP").get_tok_pooling_type() == "STEP"
    for name in ("normalize", "softmax", "activation"):
        assert PoolerConfig(**{name: False}).use_activation is False
    assert PoolerConfig(logit_bias=2).logit_mean == 2
    config = PoolerConfig(pooling_type="CLS", normalize=True, returned_token_ids=[1, 2])
    assert dataclasses.replace(config, dimensions=8).get_seq_pooling_type() == "CLS"
    assert read_config(dataclasses.asdict(config)) == config


@pytest.mark.parametrize(
    "fields",
    [
        {"pooling_type": "CLS", "seq_pooling_type": "CLS"},
        {"pooling_type": "ALL", "tok_pooling_type": "STEP"},
        {"seq_pooling_type": "STEP"},
        {"tok_pooling_type": "MEAN"},
        {"use_activation": True, "softmax": False},
        {"use_activation": "no"},
        {"logit_mean": 1, "logit_bias": 2},
        {"logit_bias": float("nan")},
        {"logit_bias": 10**400},
        {"logit_sigma": 0},
        {"dimensions": 0},
        {"dimensions": True},
        {"max_embed_len": 1.5},
        {"returned_token_ids": []},
        {"returned_token_ids": [-1]},
        {"step_tag_id": 3, "tok_pooling_type": "ALL"},
    ],
)
def test_a_bad_field_is_named(fields):
    with pytest.raises(InvalidRequest) as caught:
        PoolerConfig(**fields)
    assert caught.value.param == next(iter(fields))


@pytest.mark.parametrize("method", ["get_seq_pooling_type", "get_tok_pooling_type"])
def test_unset_types_raise(method):
    with pytest.raises(InvalidRequest, match="not set"):
        getattr(PoolerConfig(), method)()


def test_the_hash_is_fixed_and_covers_only_the_pooling_types():
    mean = PoolerConfig(pooling_type="MEAN").compute_hash()
    assert mean == "16ab055d89684593e5feea17dfb05d30760ea1bceb270d5f767dec6ae13975ca"
    assert PoolerConfig(pooling_type="MEAN", dimensions=3, normalize=False).compute_hash() == mean
    others = [PoolerConfig(pooling_type=kind).compute_hash() for kind in ("CLS", "ALL", "STEP")]
    assert len({mean, *others}) == 4


@pytest.mark.parametrize(
    ("given", "why"), [("{", "not valid JSON"), ("[]", "must be"), ({"dims": 3}, "no field 'dims'")]
)
def test_bad_json(given, why):
    with pytest.raises(InvalidRequest, match=why):
        read_config(given)
