"""The measurement itself, on a clock that only the calls move."""

import numpy as np
import pytest

from rpnkit.evaluate.data.samples import Sample
from rpnkit.evaluate.speed import latency
from rpnkit.evaluate.speed.latency import Contestant, busy_notes, measure
from rpnkit.evaluate.speed.stage_times import split_by_stage
from rpnkit.evaluate.speed.workload import choose_images


class Clock:
    def __init__(self, monkeypatch):
        self.now, self.log, self.share = 0.0, [], 1.0
        monkeypatch.setattr(latency, "perf_counter", lambda: self.now)
        monkeypatch.setattr(latency, "_yardstick", lambda: (1000.0, self.share))

    def call(self, name, milliseconds):
        """`milliseconds` takes the number of earlier calls."""

        def run():
            seconds = milliseconds(self.log.count(name)) / 1000
            self.log.append(name)
            self.now += seconds
            return {"model": 0.75 * seconds}

        return run


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def test_the_figures_are_those_of_the_warm_calls(clock):
    call = clock.call("a", lambda count: 5000 if count == 0 else 40 if count % 20 == 0 else 4)
    (timing,) = measure([Contestant("cpu", 2, [call])], seconds=2)
    assert (timing.p50_ms, timing.p99_ms, max(timing.samples_ms), timing.noise) == pytest.approx(
        (4, 40, 40, 0), abs=1e-6
    )
    assert timing.images_per_second == pytest.approx(2000 / 5.8, rel=0.02)
    assert timing.parts_ms == {"model": 3} and timing.runs == len(clock.log) - 1


def test_a_gpu_gets_three_calls_to_warm_up_however_slow_they_are(clock):
    (timing,) = measure([Contestant("cuda:0", 1, [clock.call("a", lambda count: 900 if count < 3 else 1)])], 0.1)
    assert timing.p99_ms == 1


def test_contestants_take_turns_and_slow_ones_still_get_three_rounds_of_every_input(clock):
    slow = [clock.call(name, lambda _: 4000) for name in "abc"]
    timings = measure([Contestant("cpu", 1, slow[:2]), Contestant("cpu", 1, slow[2:])], seconds=1)
    assert "".join(clock.log) == "ac" + "abc" * 3
    assert [timing.runs for timing in timings] == [6, 3]


def test_a_machine_that_changes_speed_shows_as_noise(clock):
    (timing,) = measure([Contestant("cpu", 1, [clock.call("a", lambda _: 2 if clock.now < 1.5 else 3)])], seconds=2)
    assert timing.noise == pytest.approx(0.5)


@pytest.mark.parametrize(("share", "warned"), [(0.97, False), (0.4, True)])
def test_a_busy_machine_is_pointed_out(clock, share, warned):
    clock.share = share
    timings = measure([Contestant("cpu", 1, [clock.call("a", lambda _: 10)])], seconds=0.1)
    assert ["40% of a core" in note for note in busy_notes(timings)] == [True] * warned


def test_a_fast_model_leaves_a_bounded_number_of_samples(clock):
    (timing,) = measure([Contestant("cpu", 1, [clock.call("a", lambda _: 0.5)])], seconds=1.2)
    assert timing.runs > 2000 and 500 < len(timing.samples_ms) <= 1000


def test_the_images_timed_are_a_few_of_the_commonest_size():
    photos = [Sample(str(n), "", np.zeros((side, 8, 3), np.uint8), {}) for n, side in enumerate([9, 5, 5, 7, 5, 5, 5])]
    assert [image.name for image in choose_images(photos)] == ["1", "2", "4", "5"]
    batch = Sample("heads", "", None, {"images": np.arange(2.0).reshape(2, 1, 1, 1), "image_sizes": np.ones((2, 2))})
    assert [(one.name, one.inputs["images"].item()) for one in choose_images([batch])] == [
        ("heads[0]", 0),
        ("heads[1]", 1),
    ]


def test_a_loop_s_body_is_not_counted_twice():
    def event(name, start, length, kind="Node"):
        return {"name": name, "ts": start, "dur": length, "cat": kind}

    events = [
        event("Conv", 1, 10),
        event("Gather", 13, 4),
        event("_inlfunc_SuppressLevels_s2_Loop_18", 12, 30),
        event("model_run", 0, 50, "Session"),
        event("Conv", 61, 7),
        event("model_run", 60, 9, "Session"),
    ]
    assert split_by_stage(events, ["SuppressLevels"]) == [{"networks": 10, "SuppressLevels": 30}, {"networks": 7}]
