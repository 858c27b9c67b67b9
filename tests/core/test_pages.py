import subprocess
import sys

import pytest

from dunnock.core.page_pool import PagePool
from dunnock.core.prefixes import History, prefix_keys, root_key
from tests.contexts import random_tokens

ROOT = root_key(b"model", "f16")


def indexed(pool, *keys):
    return [pool.index(pool.take(), key) for key in keys]


def test_the_lowest_free_page_goes_first():
    pool = PagePool(10)
    assert [pool.take() for _ in range(4)] == [0, 1, 2, 3]
    for page in (2, 0, 3):
        pool.release(page)
    assert [pool.take() for _ in range(4)] == [0, 2, 3, 4]


def test_equal_pages_are_held_once():
    pool = PagePool(10)
    assert indexed(pool, b"a", b"b") == indexed(pool, b"a", b"b") == [0, 1]
    pool.audit([0, 1, 0, 1])


def test_the_cache_gives_way_from_the_end_of_a_prefix():
    pool = PagePool(3)
    for page in reversed(indexed(pool, b"a", b"b", b"c")):
        pool.release(page)
    pool.trim(2)
    assert list(pool.cached) == [1, 0]
    assert [pool.take(), pool.take()] == [2, 1]
    assert pool.by_key == {b"a": 0}
    pool.audit([1, 2])


def test_a_key_needs_the_same_model_kv_type_and_ids_from_the_start():
    first, second = random_tokens(32, 1), random_tokens(32, 2)
    prompts = (first + second, second + second, [*first, *second[:-1], 0])
    roots = (ROOT, root_key(b"other", "f16"), root_key(b"model", "f32"))
    assert len({list(prefix_keys(root, ids))[1] for root in roots for ids in prompts}) == 9


def test_keys_do_not_depend_on_how_a_sequence_got_its_ids():
    history, tokens = History([ROOT]), random_tokens(100)
    for length, more in [(0, tokens[:31]), (31, [9] * 70), (31, tokens[31:64]), (64, tokens[64:])]:
        history.truncate(length)
        history.extend(more)
    assert (history.keys, history.tokens) == ([ROOT, *prefix_keys(ROOT, tokens)], tokens)


@pytest.mark.heavy
def test_a_key_means_the_same_in_another_process():
    program = (
        "from dunnock.core.prefixes import *\n"
        "print(list(prefix_keys(root_key(b'model', 'f16'), range(64)))[-1].hex())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.strip() == list(prefix_keys(ROOT, range(64)))[-1].hex()
