"""Work in threads keeps its order, its bounds and its errors."""

import threading
import time

import pytest

from pulsecast.codec.parallel import ordered_map


@pytest.mark.parametrize("threads", [2, 3, 40])
def test_results_are_in_order_and_items_are_taken_only_a_little_ahead(threads):
    taken = []

    def items():
        for number in range(500):
            taken.append(threading.get_ident())
            yield number

    for number, result in enumerate(ordered_map(lambda n: n * n, items(), threads, ahead=2)):
        assert result == number * number
        assert len(taken) <= number + 2 * threads + 1
    assert taken == [threading.get_ident()] * 500


def test_every_thread_works_at_once():
    barrier = threading.Barrier(12, timeout=30)
    assert sorted(ordered_map(lambda _: barrier.wait(), range(12), 12)) == list(range(12))


def test_after_an_error_nothing_is_still_running():
    running = set()

    def work(number):
        running.add(number)
        time.sleep(0.01)
        running.remove(number)
        return 1 / (number - 5)

    with pytest.raises(ZeroDivisionError):
        list(ordered_map(work, range(100), 4))
    assert not running
