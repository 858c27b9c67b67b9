import json

import pytest

from dunnock.errors import InvalidRequest
from dunnock.jobs.affinity import prefix_key
from dunnock.jobs.cluster import Placement, place
from dunnock.server.recent import Recent

NODES = [{"memory": 1.0}, {"CPU": 8.0, "GPU": 1.0}, {"CPU": 16.0, "GPU": 2.0}]


@pytest.mark.parametrize(
    ("replicas", "options", "expected"),
    [
        (None, {}, Placement(2, 8, 0)),
        (1, {}, Placement(1, 16, 0)),
        (5, {}, Placement(5, 4, 0)),
        (None, {"threads": 4}, Placement(6, 4, 0)),
        (None, {"device": "cuda"}, Placement(3, 8, 1)),
    ],
)
def test_engines_share_the_cluster(replicas, options, expected):
    assert place(NODES, replicas, options) == expected


@pytest.mark.parametrize(("replicas", "options"), [(25, {}), (0, {}), (None, {"threads": 17})])
def test_what_cannot_fit_is_refused_and_does_not_wait(replicas, options):
    with pytest.raises(InvalidRequest):
        place(NODES, replicas, options)


def key(earlier=None, **fields):
    return prefix_key(json.dumps(fields).encode(), earlier or Recent())


def test_a_response_is_followed_to_its_replica():
    earlier = Recent()
    earlier.keep("resp_1", json.dumps(key(input="Hi")))
    assert key(earlier, input="More", previous_response_id="resp_1") == key(input="Hi")
    assert key(earlier, input="More", previous_response_id="resp_2") == key(input="More")


def test_requests_that_start_alike_share_a_key():
    first, reply = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}
    assert key(messages=[first]) == key(messages=[first, reply, first], seed=1)
    assert key(messages=[first]) != key(messages=[reply])
    assert key(prompt="a" * 300 + "b") == key(prompt=["a" * 300 + "c"]) != key(prompt="b" * 300)
    assert key(prompt=[1, 2]) != key(prompt=[1, 3])


@pytest.mark.parametrize("body", [b"", b"[]", b"{}", b"\xff", b"[" * 10**5, b'{"input": [{}]}'])
def test_a_body_with_no_prompt_has_no_key(body):
    assert prefix_key(body, Recent()) is None
