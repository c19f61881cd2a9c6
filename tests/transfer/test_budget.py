import weakref

from shardflow.transfer.running.budget import Budget


def lent(budget, share, size):
    with budget.lend(share, size) as buffer:
        assert len(buffer) >= size
        return weakref.ref(buffer)


def test_a_buffer_goes_to_the_next_holder_and_is_freed_with_the_last():
    budget = Budget(300, holders=3)
    with budget.lend(100, 100):
        first = lent(budget, 100, 90)
        assert lent(budget, 100, 80)() is first() is not None
    assert first() is None


def test_spare_buffers_never_add_to_the_budget():
    budget = Budget(300, holders=3)
    with budget.lend(100, 100):
        small = lent(budget, 100, 90)
        with budget.lend(200, 200) as buffer:
            assert small() is None
        large = weakref.ref(buffer)
        del buffer
        with budget.lend(100, 100) as buffer:
            assert large() is None
            assert len(buffer) == 100
