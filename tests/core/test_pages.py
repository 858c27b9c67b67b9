from dunnock.core.pages import NO_PAGE, PagePool


def chain(pool, *contents):
    pages = []
    for tokens in contents:
        pages.append(pool.index(pool.take(), pages[-1] if pages else NO_PAGE, tokens))
    return pages


def test_the_lowest_free_page_goes_first():
    pool = PagePool(10, cache_limit=0)
    assert [pool.take() for _ in range(4)] == [0, 1, 2, 3]
    for page in (2, 0, 3):
        pool.release(page)
    assert [pool.take() for _ in range(4)] == [0, 2, 3, 4]


def test_a_hit_needs_the_same_ids_after_the_same_prefix():
    pool = PagePool(10, cache_limit=10)
    collides = 1 + (2**61 - 1)
    assert hash(collides) == hash(1)
    first, second = chain(pool, [1], [2])
    assert pool.find(first, [2]) == second
    assert pool.find(NO_PAGE, [2]) is None
    assert pool.find(NO_PAGE, [collides]) is None


def test_equal_pages_are_held_once():
    pool = PagePool(10, cache_limit=10)
    assert chain(pool, [1], [2]) == chain(pool, [1], [2]) == [0, 1]
    pool.audit([0, 1, 0, 1])


def test_the_cache_has_a_cap_and_gives_way_from_the_end_of_a_prefix():
    pool = PagePool(3, cache_limit=2)
    for page in reversed(chain(pool, [1], [2], [3])):
        pool.release(page)
    assert list(pool.cached) == [1, 0]
    assert [pool.take(), pool.take()] == [2, 1]
    assert pool.find(NO_PAGE, [1]) == 0 and pool.find(0, [2]) is None
    pool.audit([1, 2])
