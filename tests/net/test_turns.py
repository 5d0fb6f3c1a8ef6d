"""The order in which the scheduler gives turns, on a clock that only the steps advance."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from sidecar.net import scheduler

SHORT, LONG = 0.0002, 0.01


class Steps:
    def __init__(self, monkeypatch):
        self.scheduler, self.now, self.passes = scheduler.Scheduler(), 1.0, 0
        self.done = []  # each step's owner, and the pass of the event loop in which it ran
        monkeypatch.setattr(scheduler, "time", SimpleNamespace(perf_counter=lambda: self.now))

    def start(self, owner, *lengths):
        async def work():
            for number, seconds in enumerate(lengths):
                await self.scheduler.turn(owner, continuing=number > 0)
                self.now += seconds
                self.done.append((owner, self.passes))

        return asyncio.create_task(work())

    async def next_pass(self):
        await asyncio.sleep(0)
        self.passes += 1

    async def finish(self, tasks):
        while not all(task.done() for task in tasks):
            assert self.passes < 5000, "some work never got its turn"
            await self.next_pass()
        return [owner for owner, _ in self.done]


@pytest.fixture
def steps(monkeypatch):
    return Steps(monkeypatch)


@pytest.mark.parametrize("owners", [1, 200])
async def test_a_burst_of_short_steps_shares_a_few_turns(steps, owners):
    await steps.finish([steps.start(number % owners, SHORT) for number in range(200)])
    assert len(steps.done) == 200
    assert len({number for _, number in steps.done}) in (8, 9)  # 40 ms of work, in turns of 5 ms


async def test_few_waiters_are_woken_in_vain_and_short_steps_soon_share_turns_again(steps, monkeypatch):
    loop, waits = asyncio.get_running_loop(), []
    monkeypatch.setattr(loop, "create_future", lambda: waits.append(1) or asyncio.Future())
    await steps.finish([steps.start(owner, 0.002) for owner in range(90)])
    assert 80 < len(waits) < 250
    steps.done.clear()
    await steps.finish([steps.start(owner, SHORT) for owner in range(200)])
    assert len({number for _, number in steps.done}) <= 11


async def test_long_steps_get_a_pass_each_and_go_round_the_owners(steps):
    order = await steps.finish([steps.start(owner, *[LONG] * 3) for owner in range(40)])
    assert len({number for _, number in steps.done}) == 120
    assert order[0] == 0 and sorted(order[1:41]) == list(range(40)) and order[41:81] == order[1:41]


async def test_an_owner_with_many_senders_gets_no_more_turns_than_another(steps):
    tasks = [steps.start("many", LONG) for _ in range(50)] + [steps.start("one", *[LONG] * 5)]
    assert (await steps.finish(tasks))[:10] == ["many", "one"] * 5


@pytest.mark.parametrize("count", [1, 3])
async def test_a_quiet_owner_goes_before_those_that_are_waiting(steps, count):
    tasks = [steps.start(owner, *[LONG] * count) for owner in range(40)]
    while len(steps.done) < 15 * count:
        await steps.next_pass()
    order = await steps.finish([*tasks, steps.start("quiet", SHORT)])
    assert order.index("quiet") <= 15 * count + 1


async def test_continuing_work_does_not_run_in_a_quiet_owners_turn(steps):
    await steps.finish([steps.start("loud", *[LONG] * 3), steps.start("quiet", SHORT)])
    assert [owner for owner, _ in steps.done] == ["loud", "quiet", "loud", "loud"]
    assert len({number for _, number in steps.done}) == 4


@pytest.mark.parametrize("seed", range(30))
async def test_cancelled_work_leaves_nobody_waiting(steps, seed):
    draw = random.Random(seed)
    tasks = [steps.start(draw.randrange(50), *draw.choices([SHORT, LONG], k=3)) for _ in range(100)]
    for _ in range(3):
        for _ in range(draw.randint(1, 4)):
            await steps.next_pass()
        for task in draw.sample(tasks, draw.choice([1, 10, 95])):
            task.cancel()
    await steps.finish(tasks)
    assert all(task.cancelled() or task.exception() is None for task in tasks)
    assert (await steps.finish([steps.start("later", LONG, LONG)]))[-2:] == ["later", "later"]
