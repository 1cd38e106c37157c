"""The choice among reading in place, preloading and the window, for a machine of 24 GB."""

import pytest

from keras_h5seq.prefetch.policy import Room, Way, Workload, decide

GB = 10**9
MACHINE = Room(free_memory=22 * GB, disk=50 * GB, window=3 * GB, ordered_window=GB // 4)


def workload(size, row_bytes, **options):
    rows, request = size // row_bytes, 2**18 if options.get("is_remote") else 2**16
    return Workload(
        rows, row_bytes, size, request, 256, 256, options.pop("batches", rows // 256), **options
    )


def ways_of(decision):
    return [choice.way for choice in decision.choices]


@pytest.mark.parametrize(
    ("load", "way"),
    [
        (workload(30 * GB, 256), Way.WINDOW),
        (workload(30 * GB, 3072), Way.WINDOW),
        (workload(30 * GB, 150_000), Way.ANNOUNCED),
        (workload(3000 * GB, 3072), Way.ANNOUNCED),
        (workload(30 * GB, 256, batches=100), Way.IN_PLACE),
        (workload(30 * GB, 256, can_hold=False), Way.ANNOUNCED),
        (workload(3 * GB, 256), Way.PRELOADED),
        (workload(15 * GB, 256), Way.PRELOADED),
        (workload(5 * GB, 256, batch_decoding=256 * 2**20), Way.WINDOW),
        (workload(3 * GB, 1024, is_remote=True), Way.PRELOADED),
        (workload(100 * GB, 1024, is_remote=True), Way.WINDOW),
    ],
)
def test_the_way(load, way):
    assert ways_of(decide([load], MACHINE)) == [way]


def test_arrays_share_one_budget_and_small_ones_stay_out_of_it():
    decision = decide([workload(30 * GB, 256)] * 2 + [workload(GB, 8)], MACHINE)
    assert ways_of(decision) == [Way.WINDOW, Way.WINDOW, Way.PRELOADED]
    assert 0.9 * MACHINE.window < decision.capacity * 256 * 2 * 256 <= MACHINE.window


def test_only_what_has_no_room_on_disk_is_fetched_again():
    half = decide([workload(100 * GB, 10**7, is_remote=True)], MACHINE)
    assert half.refetched_bytes == pytest.approx(50 * GB, rel=0.01)
    assert decide([workload(40 * GB, 10**7, is_remote=True)], MACHINE).refetched_bytes == 0
