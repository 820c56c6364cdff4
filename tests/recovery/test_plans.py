"""When extra saves are made, on a virtual clock."""

import random

import pytest

from robust_tpu.model_dir.status import Timing
from robust_tpu.supervise.extra_saves import History, between_saves
from robust_tpu.supervise.save_agreement import Agreement, Ballot, Coordinator, why_no_agreement
from robust_tpu.watch.save_plan import Orders, Pacer, Plan
from tests.support import docs

HOUR = 3600


def train(orders, steps, own_steps=None, save_seconds=5.0):
    """Steps take a second. Returns the pacer, and the steps of the extra saves."""
    pacer = Pacer()
    pacer.follow(orders)
    now = 0.0
    extra = []
    for step in steps:
        now += 1
        saves_anyway = own_steps is not None and step % own_steps == 0
        is_due = pacer.offer(step, now, saves_anyway)
        assert pacer.offer(step, now) == is_due
        if is_due and not saves_anyway:
            extra.append(step)
        if is_due or saves_anyway:
            now += save_seconds
    return pacer, extra


def test_a_lone_process_saves_by_the_time_and_measures_what_that_costs():
    pacer, extra = train(Orders(every_seconds=10), range(1, 50))
    assert extra == [11, 21, 31, 41]
    assert (pacer.state.cost, pacer.state.rate) == pytest.approx((5, 1))


def test_the_scripts_own_saves_count():
    pacer, extra = train(Orders(every_seconds=10), range(1, 50), own_steps=15)
    assert extra == [11, 25, 40]
    assert pacer.state.own_interval == pytest.approx(15)


def test_a_plan_stays_in_force_when_the_count_begins_again():
    _, extra = train(Orders(agreed=[Plan(1, from_step=15, every=10)]), [*range(1, 30), *range(1, 14)])
    assert extra == [15, 25, 11]


def test_a_notice_gives_one_save_which_is_reported_once_the_trainer_has_gone_on():
    assert train(Orders(save_now=True), [7])[0].state.last_save is None
    pacer, extra = train(Orders(every_seconds=1, save_now=True), range(7, 20))
    assert (extra, pacer.state.last_save) == ([7], 7)


def test_orders_survive_their_file_and_a_later_releases_fields():
    orders = Orders(True, 2.5, False, [Plan(1, 10, 5)], Plan(2, 30, 0, True))
    assert Orders.decode(orders.encode().replace(b"{", b'{"new": 1, ', 1)) == orders


@pytest.mark.parametrize(("cost", "expected"), [(None, 600), (40, 560), (500, 500)])
def test_a_fixed_interval_includes_the_save_unless_that_would_leave_no_time_to_train(cost, expected):
    assert between_saves(600.0, History(0, 0, cost, None)) == expected


def test_auto_saves_sooner_as_failures_come_and_later_as_saves_cost_more():
    def minutes(failures, cost):
        return round(between_saves("auto", History(100 * HOUR, failures, cost, None)) / 60)

    assert minutes(failures=17, cost=40) == 22
    assert minutes(failures=71, cost=40) == 11
    assert minutes(failures=17, cost=160) == 44
    assert minutes(failures=17, cost=0.001) == 1
    assert minutes(failures=17, cost=None) == 1


@pytest.mark.parametrize(("cost", "extra_saves"), [(5, 7), (40, 2), (200, 0)])
def test_auto_cuts_the_scripts_own_interval_evenly(cost, extra_saves):
    seconds = between_saves("auto", History(100 * HOUR, 17, cost, HOUR))
    _, extra = train(Orders(every_seconds=seconds), range(HOUR + 1), own_steps=HOUR)
    assert len(extra) == extra_saves


def test_no_plan_is_proposed_unless_every_process_can_be_asked():
    ready = Ballot(voters=1, processes=2, step=10, rate=1.0, every=5)
    coordinator = Coordinator(Timing(1, 1, 10))
    assert coordinator.revise(Agreement(), [ready, ready], 0).proposed is not None
    for ballots, why in (([ready, Ballot()], "host 1 does not take part"), ([ready], "only 1 can be reached")):
        assert coordinator.revise(Agreement(), ballots, 0) == Agreement()
        assert why in why_no_agreement(ballots)


class Host:
    """A trainer and its supervisor. The script saves by itself at every 70th step."""

    def __init__(self):
        self.pacer = Pacer()
        self.step = 0
        self.saves = []  # The steps at which a save was asked for.
        self.ballot = Ballot()

    def publish(self, every, wants_last):
        number, accepts = self.pacer.state.vote or (0, True)
        if accepts:
            votes = {"accepted": number, "rejected": 0}
        else:
            votes = {"accepted": 0, "rejected": number}
        self.ballot = Ballot(1, 1, self.pacer.step, 0.5, every, wants_last, **votes)

    def try_step(self, stride):
        if self.pacer.must_wait(self.step + stride):
            return
        self.step += stride
        if self.pacer.offer(self.step, self.step, saves_anyway=self.step % 70 == 0):
            self.saves.append(self.step)


@pytest.mark.parametrize("seed", range(60))
def test_hosts_save_at_the_same_steps_and_never_deadlock_however_late_the_news_comes(seed):
    chance = random.Random(seed)
    hosts = [Host() for _ in range(chance.randint(2, 5))]
    stride = chance.choice([1, 7])  # Steps from one offer to the next.
    lag = chance.choice([2, 6, 15])  # The mean time that news takes.
    agreement = Agreement()
    coordinator = Coordinator(Timing(1, 1, 60))
    every = 10
    for now in range(1500):
        if chance.random() < 0.01:
            every = chance.randint(1, 60)
        if chance.random() < 0.002:  # Another host takes the lead.
            coordinator = Coordinator(Timing(1, 1, 60))
        for host in hosts:
            if chance.random() < 1 / lag:
                host.pacer.follow(Orders(agreed=agreement.agreed, proposed=agreement.proposed))
            if chance.random() < 1 / lag:
                host.publish(every, wants_last=now > 1000 and host is hosts[-1])
            if host.step <= min(other.step for other in hosts) + 3 * stride and chance.random() < 0.7:
                host.try_step(stride)
        agreement = coordinator.revise(agreement, [host.ballot for host in hosts], now)
    reached = min(host.step for host in hosts)
    saves = [[step for step in host.saves if step <= reached] for host in hosts]
    assert saves == [saves[0]] * len(hosts)
    assert len(saves[0]) > 2
    assert reached > 400 * stride
    assert {host.pacer.state.last_save for host in hosts} in ({saves[0][-1]}, {None})


def test_the_manuals_loop_runs_with_no_supervisor():
    assert docs.run_page("docs/recovery.md", {})["step"] == 1000
