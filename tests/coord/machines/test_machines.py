"""One short scenario for each race, and for rules that the simulator does not judge."""

import pytest
from msgspec.structs import replace

from ftrt.coord import messages as m
from ftrt.coord.machines.job import LighthouseSettings
from ftrt.coord.machines.lighthouse import Lighthouse
from ftrt.coord.machines.rank import Rank
from ftrt.coord.machines.replica import LIGHTHOUSE, Replica
from ftrt.coord.version import Version, origin_of

FRESH = Version.start(0, None)


def at(step, under="L"):
    """The version at `step` of the history that began under that lighthouse."""
    return Version(step, origin_of(under) % 1000 + step, 1, origin_of(under))


def roster(roster_id, keys):
    return m.Roster(roster_id, int(roster_id.partition("-")[2]), "", tuple(keys), tuple(keys))


class Scene:
    """A lighthouse named L, and replicas with one-letter names that say what a test tells them."""

    def __init__(self, names="", min_replicas=1):
        self.lighthouse = Lighthouse(LighthouseSettings(min_replicas, 60.0, 5.0, 0.0), "L", 0.0)
        self.now, self.turn, self.heard, self.trained = 0.0, 0, {}, {}
        for name in names:
            self.hello(name)

    def _note(self, outgoing):
        for peer, message in outgoing:
            self.heard.setdefault(peer.decode(), []).append(message)
            if isinstance(message, m.Train):
                self.trained[peer.decode()] = message

    def say(self, peer, message):
        self._note(self.lighthouse.receive(peer.encode(), message, self.now))

    def hello(self, peer, *report, **more):
        self.say(peer, m.Hello(m.Profile(peer[0], peer[0], "job"), *report, **more))

    def ask(self, peers, version, can_move=True, **more):
        for peer in peers.split():
            self.turn += 1
            if train := self.trained.get(peer):
                more |= {"quorum_id": train.quorum_id, "attempt": train.attempt}
            self.say(peer, m.Ask(self.turn, version, can_move, **more))

    def close(self, peer):
        self._note(self.lighthouse.disconnected(peer.encode(), self.now))

    def wait(self, seconds):
        for _ in range(int(seconds * 2)):
            self.now += 0.5
            self._note(self.lighthouse.tick(self.now))

    def last(self, peer):
        return self.heard[peer][-1]

    def all(self, peer, kind):
        return [message for message in self.heard.get(peer, []) if isinstance(message, kind)]

    def events(self, kind):
        return [event for event in self.lighthouse.job.events if event.kind == kind]


def test_a_late_hello_from_an_old_connection_does_not_displace_the_new_one():
    scene = Scene()
    scene.hello("a-new", serial=2)
    scene.hello("a-old", serial=1)
    scene.close("a-old")
    scene.ask("a-new", FRESH)
    assert isinstance(scene.last("a-new"), m.Train)


def test_a_repeat_of_an_old_leave_does_not_remove_a_replica_that_has_come_back():
    scene, leave = Scene(), m.Leave(False, "its rank 1 is gone", serial=1)
    for serial in (1, 2):
        scene.hello("a", serial=serial)
        scene.say("a", leave)
    scene.ask("a", FRESH)
    assert isinstance(scene.last("a"), m.Train)


def test_a_replica_that_asks_again_is_told_again_what_it_waits_for():
    scene = Scene("a", min_replicas=2)
    for _ in range(2):
        scene.ask("a", FRESH)
        scene.wait(1)
        scene.say("a", m.Withdraw(scene.turn))
    assert [waiting.starved for waiting in scene.all("a", m.Waiting)] == [True, True]


def test_a_newcomer_waits_for_a_replica_that_backs_off_with_the_only_state():
    scene = Scene("ab")
    for fault in (None, m.Fault("own", "once"), m.Fault("own", "twice")):
        scene.ask("b", at(7), fault=fault)
        scene.ask("a", at(7))
    assert scene.last("a").roster.keys == ("a",)
    scene.close("a")
    scene.hello("c")
    scene.ask("c", FRESH)
    scene.wait(1)
    assert isinstance(scene.last("b"), m.Export)
    assert not scene.all("c", m.Train)


def test_a_late_member_is_still_needed_if_the_others_die_before_a_new_quorum_trains():
    scene = Scene("ab")
    scene.ask("a b", at(7))
    scene.hello("c")
    scene.ask("c", FRESH)
    scene.ask("b", at(8))
    scene.wait(61)
    assert isinstance(scene.last("b"), m.Export)
    scene.close("b")
    scene.wait(61)
    assert not scene.all("c", m.Train)
    scene.ask("a", at(8))
    assert isinstance(scene.last("a"), m.Export)


@pytest.mark.parametrize("loss", ["death", "invalid state"])
def test_a_late_member_is_needed_again_if_the_quorum_without_it_is_lost_in_the_same_step(loss):
    scene = Scene("ab")
    scene.ask("a b", at(7))
    scene.ask("b", at(7))
    scene.wait(61)
    assert scene.last("b").roster.keys == ("b",)
    scene.close("b") if loss == "death" else scene.ask("b", None)
    scene.hello("c")
    scene.ask("c", at(3))
    scene.wait(61)
    assert not scene.all("c", m.Train)
    scene.ask("a", at(7))
    assert isinstance(scene.last("a"), m.Export)


def test_a_later_quorum_with_far_less_progress_does_not_displace_an_earlier_one():
    scene = Scene()
    scene.hello("a", roster("K-3", "a"), 11, at(12, "K"), True)
    scene.hello("b", roster("K-5", "b"), 3, at(3, "K"), True)
    assert not scene.all("a", m.Abort)
    assert scene.last("b").roster_id == "K-5"


@pytest.mark.parametrize("members", ["b", "bc"], ids=["all there", "one absent"])
def test_going_on_with_a_reported_quorum_that_is_behind_is_an_event(members):
    scene = Scene("a")
    scene.ask("a", at(12, "K"))
    scene.close("a")
    scene.hello("b", roster("K-2", members), 7, at(8, "K"), True)
    scene.ask("b", at(9, "K"), intact=True, sure=True, quorum_id="K-2", attempt=7)
    assert isinstance(scene.last("b"), m.Train)
    assert "from step 12 to 9" in scene.events("regress")[0].text


@pytest.fixture
def newcomer():
    """Replica n has begun from scratch under this lighthouse, and is at step 100."""
    scene = Scene("n")
    scene.ask("n", FRESH)
    scene.ask("n", at(100), intact=True)
    return scene


def test_a_newcomer_that_reconnects_still_loses_to_the_real_history(newcomer):
    newcomer.close("n")
    newcomer.hello("r", roster("K-2", "r"), 4, at(3, "K"))
    newcomer.hello("n-again", roster("L-1", "n"), 2, at(100), True)
    newcomer.ask("n-again", at(101))
    newcomer.ask("r", at(3, "K"), exported=True)
    assert newcomer.last("n-again").version == at(3, "K")


def test_a_checkpoint_of_the_newcomers_loses_with_them(newcomer):
    newcomer.hello("c")
    newcomer.hello("r")
    newcomer.ask("c", Version(100, at(100).history), exported=True)
    newcomer.ask("r", at(3, "K"), exported=True)
    newcomer.ask("n", at(101))
    assert newcomer.last("n").version == newcomer.last("c").version == at(3, "K")


def test_a_replica_back_with_no_progress_neither_wins_nor_uses_up_the_real_ones_claim(newcomer):
    newcomer.hello("z", roster("K-1", "rz"), 1, FRESH)
    assert not newcomer.events("regress")
    newcomer.close("z")
    newcomer.hello("r", roster("K-2", "r"), 4, at(3, "K"))
    newcomer.ask("n", at(101))
    newcomer.ask("r", at(3, "K"), exported=True)
    assert newcomer.last("n").version == at(3, "K")


def test_newcomers_go_on_if_the_real_history_dies_before_it_has_healed_them(newcomer):
    newcomer.hello("r", roster("K-2", "r"), 4, at(3, "K"))
    newcomer.close("r")
    newcomer.ask("n", at(101))
    assert isinstance(newcomer.last("n"), m.Train)


def test_a_job_that_newcomers_finished_is_not_over_for_the_real_history(newcomer):
    newcomer.say("n", m.Leave(True, "", at(101), "L-1", 2))
    newcomer.hello("f")
    newcomer.hello("r", roster("K-2", "r"), 4, at(3, "K"))
    newcomer.ask("r", at(3, "K"))
    assert newcomer.last("f") == m.Finished("job")
    assert isinstance(newcomer.last("r"), m.Train)


def test_a_heal_that_fails_at_both_ends_counts_once_against_its_joiner():
    scene, broke = Scene("ab"), m.Fault("transfer", "broke")
    for fault in (None, broke):
        scene.ask("a", at(7), exported=True, fault=fault)
        scene.ask("b", FRESH, fault=fault)
    assert len(scene.all("b", m.Receive)) == 2
    assert not scene.all("b", m.Blame)


def test_shrink_only_admits_nobody_new():
    scene = Scene("a")
    scene.ask("a", at(7))
    scene.hello("b")
    scene.ask("b", at(8))
    scene.ask("a", at(8), intact=True, shrink_only=True)
    assert (scene.last("a").roster, scene.last("a").heal_next) == (None, False)
    scene.ask("a", at(9), False, intact=True)
    assert scene.last("a").heal_next


def test_a_replica_that_fails_the_audit_straight_after_its_heal_is_stopped():
    scene = Scene("abc")
    scene.ask("a b", at(50), fingerprint=1, exported=True)
    scene.ask("c", at(50), fingerprint=2)
    assert isinstance(scene.last("c"), m.Receive)
    scene.ask("a", at(50), fingerprint=1)
    scene.ask("c", at(50), fingerprint=1, heals=1, healed_step=50)
    scene.ask("a b", at(100), fingerprint=3, intact=True)
    scene.ask("c", at(100), fingerprint=4, heals=1, healed_step=50, intact=True)
    assert "unregistered state" in scene.last("c").reason
    assert scene.last("a").roster.keys == ("a", "b")


def test_the_loser_of_an_audit_does_not_win_once_the_winner_has_died():
    scene = Scene("abc")
    scene.ask("a", at(50), fingerprint=1, exported=True)
    scene.ask("b", at(50), fingerprint=1, heals=1, healed_step=49, exported=True)
    scene.ask("c", at(50), fingerprint=2)
    assert scene.last("c").roster.keys == ("a", "c")
    scene.close("a")
    scene.ask("c", at(50), fingerprint=2, exported=True, intact=False)
    assert scene.last("c").roster.keys == ("b", "c") and isinstance(scene.last("c"), m.Receive)


def test_clean_leavers_are_held_until_the_others_have_finished_the_step():
    scene = Scene("abc")
    scene.ask("a b c", at(1))
    for name in "ab":
        scene.say(name, m.Leave(True, "", at(2), "L-1", 1))
    scene.say("c", m.Heartbeat(voted_attempt=0))
    assert all(isinstance(scene.last(name), m.Train) for name in "abc")
    scene.say("c", m.Heartbeat(voted_attempt=1))
    assert scene.last("a") == scene.last("b") == m.Released()


def test_a_steady_round_carries_no_member_list():
    scene = Scene("abc")
    scene.ask("a b c", at(1))
    scene.ask("a b c", at(2), False, intact=True)
    assert scene.last("a") == m.Train(4, "L-1", 2)


JOINS = [m.Join(rank, 2, "a", f"rank{rank}", serial=1) for rank in (0, 1)]


def replica_of_two(joined=2):
    replica = Replica(m.Profile("a", "a"), 2)
    replica.lighthouse_connected()
    for join in JOINS[:joined]:
        replica.from_rank(join.rank, join)
    return replica


def test_a_late_join_from_an_old_connection_is_refused():
    replica = replica_of_two()
    replica.from_rank(1, replace(JOINS[1], serial=3))
    assert replica.refusal(replace(JOINS[1], serial=2))
    assert not replica.refusal(replace(JOINS[1], serial=4))


def test_an_abort_reaches_a_donors_rank_that_still_sends_after_another_has_finished():
    replica = replica_of_two()
    for rank in (0, 1):
        replica.from_rank(rank, m.Ask(1, at(7), True))
    replica.from_lighthouse(m.Send(1, roster("L-4", "ab")))
    replica.from_rank(0, m.Ask(2, at(7), True))
    abort = m.Abort("L-4", "b failed")
    assert (1, abort) in replica.from_lighthouse(abort)


def test_a_rank_that_missed_its_answer_gets_the_same_one_and_then_the_abort():
    """Told to sit out, it would run a shorter share than the rank whose collectives it is in."""
    replica, train = replica_of_two(), m.Train(1, "L-1", 1, roster("L-1", "ab"))
    for rank in (0, 1):
        replica.from_rank(rank, m.Ask(1, at(7), False))
    replica.from_lighthouse(train)
    replica.rank_lost(1, silent=True, now=0.0)
    replica.from_rank(1, replace(JOINS[1], serial=2))
    (_, answer), (_, abort) = replica.from_rank(1, m.Ask(1, at(7), False))
    assert (answer, abort.roster_id) == (train, "L-1")


def test_ranks_leave_after_a_step_that_one_began_once_it_had_offered_to_leave():
    replica = replica_of_two()
    for rank in (0, 1):
        replica.from_rank(rank, m.Ask(1, at(7), True))
    replica.from_rank(0, m.CanLeave(0))
    replica.from_lighthouse(m.Train(1, "L-1", 1, roster("L-1", "ab")))
    assert (1, m.LeaveAt(1)) in replica.from_rank(1, m.CanLeave(0))


def test_a_rank_that_missed_the_answer_does_not_leave_before_the_step_that_the_others_began():
    replica, rank = replica_of_two(), Rank(JOINS[1], init_sync=False)

    def pump():
        said, rank.outbox = rank.outbox, []
        return [out for one in said for to, out in replica.from_rank(1, one) if to == 1]

    replica.from_rank(0, m.Ask(1, FRESH, True))
    replica.from_rank(0, m.CanLeave(0))
    rank.ask(can_move=True)
    rank.begin_drain("signal")
    on_its_way = pump()
    assert m.LeaveAt(0) in on_its_way
    replica.from_lighthouse(m.Train(1, "L-1", 1, roster("L-1", "ab")))
    rank.withdraw()
    for message in on_its_way:
        rank.receive(message)
    assert rank.drain.must_wait()
    for message in pump():
        rank.receive(message)
    assert not rank.drain.is_due(0) and rank.drain.is_due(1)


def test_a_share_that_may_not_heal_does_not_wait_for_a_rank_that_is_in_its_forward_pass():
    replica, claim = replica_of_two(), m.Claim(4, 4, 2)
    replica.from_rank(1, m.Ask(1, at(7), False, claim=claim))
    replica.from_rank(0, m.Withdraw(1))
    answers = replica.from_rank(0, m.Ask(2, at(7), False, claim=claim))
    assert [type(answer) for to, answer in answers if to == 0] == [m.SitOut]


def test_a_rank_that_is_a_step_ahead_waits_for_the_other_to_catch_up():
    replica = replica_of_two()
    replica.from_rank(0, m.Ask(1, at(7), False, passes=4))
    answers = replica.from_rank(1, m.Ask(1, at(7), True, passes=5))
    assert [(type(answer), answer.passes) for _, answer in answers] == [(m.SitOut, 5)] * 2


def test_the_job_may_finish_while_its_absent_members_expire():
    scene = Scene("ab")
    scene.ask("a b", at(1))
    scene.hello("c")
    scene.say("a", m.Leave(True, "", at(2), "L-1", 1))
    scene.now += 10  # the lighthouse was frozen, so those who hung up may return
    scene.close("b")
    scene.close("c")
    scene.wait(6)
    assert [event.replica for event in scene.events("death")] == ["b"]
    assert scene.events("finished")


def test_rank_0_hears_that_the_job_is_over_only_when_every_rank_can():
    replica, over = replica_of_two(joined=1), m.Finished("job")
    assert replica.from_lighthouse(over) == []
    assert replica.from_rank(1, JOINS[1]) == [(0, over), (1, over)]


@pytest.mark.parametrize("voided", [False, True])
def test_a_blocked_rank_runs_the_step_that_another_has_begun_and_only_that_one(voided):
    """Otherwise each waits for the other: one for an answer, one in a sharded forward pass."""
    replica, ranks = replica_of_two(), [Rank(join, init_sync=False) for join in JOINS]

    def deliver(outgoing):
        for destination, message in outgoing:
            if destination == LIGHTHOUSE and isinstance(message, m.Ask):
                deliver(replica.from_lighthouse(m.SitOut(message.turn, "it is behind")))
            elif destination != LIGHTHOUSE:
                ranks[destination].receive(message)

    def ask(index, can_move):
        ranks[index].ask(can_move)
        deliver(replica.from_rank(index, ranks[index].outbox.pop()))

    ask(0, can_move=True)
    if voided:
        deliver(replica.from_rank(0, m.Withdraw(1)))
        ask(0, can_move=True)
    ask(1, can_move=False)
    assert isinstance(ranks[0].answer, m.SitOut)
    assert ranks[0].step_begins
    ask(0, can_move=True)
    while ranks[1].turn < ranks[0].turn:
        ask(1, can_move=True)
    assert not ranks[0].step_begins
    assert not ranks[1].step_begins
