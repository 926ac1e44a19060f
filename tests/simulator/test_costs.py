"""What one fault costs a healthy job, wherever in a step it strikes. Time is simulated."""

from dataclasses import replace

import pytest

from tests.simulator.driver import TIMEOUT_S
from tests.simulator.interludes import PARTS
from tests.simulator.network import HEARTBEAT_TIMEOUT_S, TICK_S
from tests.simulator.world import Shape, World

SEEDS = range(16)
A_FEW_STEPS_S = TICK_S


@pytest.fixture(params=[1, 2], ids=["1 rank", "2 ranks"])
def jobs(request):
    """Healthy jobs of three replicas, each stopped at another point of a step."""

    def build(**shape):
        for seed in SEEDS:
            world = World(Shape(3, request.param, peers_notice=False, **shape), seed)
            world.recover()
            for _ in range(world.rng.randrange(40)):
                world.move()
            world.events.clear()
            yield world

    return build


def kinds(world):
    return [event.kind for event in world.events]


def test_a_crash_costs_no_timeout(jobs):
    for world in jobs():
        victim, *survivors = world.replicas
        world.rng.choice(victim.ranks).die()
        world.train(3, survivors, within_s=A_FEW_STEPS_S)


def test_a_freeze_costs_one_heartbeat_timeout_and_the_replica_heals_when_it_wakes(jobs):
    for world in jobs():
        victim, *survivors = world.replicas
        world.rng.choice(victim.ranks).frozen = True
        world.train(3, survivors, within_s=HEARTBEAT_TIMEOUT_S + TICK_S + A_FEW_STEPS_S)
        world.recover()
        assert world.replicas[0] is victim


def test_a_stuck_thread_costs_one_timeout_and_not_the_sum_of_two(jobs):
    for world in jobs():
        victim, *survivors = world.replicas
        world.rng.choice(victim.ranks).stuck_until = float("inf")
        world.train(3, survivors, within_s=TIMEOUT_S + TICK_S + A_FEW_STEPS_S)


def test_a_replica_that_is_cut_off_from_its_peers_costs_them_one_timeout_and_one_probe(jobs):
    for place, world in zip([0, 1, 2] * 3, jobs(min_replicas=2), strict=False):
        victim = world.replicas[place]
        others = [replica for replica in world.replicas if replica is not victim]
        victim.unreachable = True
        world.train(3, others, within_s=TIMEOUT_S + HEARTBEAT_TIMEOUT_S + 2 * TICK_S)
        dropped, until = world.counts["dropped steps"], world.now + 5
        world.run_until(lambda w=world, until=until: w.now > until, 10, "time passes")
        victim = world.start(place)  # on the same host
        victim.unreachable = True
        world.train(30, others, within_s=TIMEOUT_S - TICK_S)
        assert world.counts["dropped steps"] == dropped
        assert {e.replica for e in world.events if e.kind == "partition"} == {victim.name}
        world.recover()
        assert world.replicas[place] is victim


def test_the_only_holder_stays_although_two_newcomers_cannot_reach_it(jobs):
    for world in jobs():
        for replica in world.replicas[:2]:
            world.kill(replica)
        holder = world.replicas[2]
        world.train(3, [holder])
        holder.unreachable = True
        newcomers = world.start(0), world.start(1)
        world.run_until(lambda w=world: "partition" in kinds(w), 3 * TIMEOUT_S, "a probe")
        world.train(3, [holder], within_s=TIMEOUT_S)
        world.recover()
        assert tuple(world.replicas[:2]) == newcomers
        assert "regress" not in kinds(world)


@pytest.mark.parametrize("place", range(3))
def test_a_cut_that_no_probe_sees_is_found_by_leaving_each_replica_out_in_turn(jobs, place):
    world = next(jobs(min_replicas=2))
    victim = world.replicas[place]
    victim.unreachable = victim.answers_probes = True
    world.run_until(lambda: not victim.alive, 40 * TIMEOUT_S, "it gives up")
    world.train(3, [replica for replica in world.replicas if replica is not victim])


def test_a_rank_that_holds_the_gil_costs_no_step(jobs):
    for world in jobs():
        job = world.lighthouse.machine.job
        job.settings, job.deadline = replace(job.settings, join_timeout_s=60.0), None
        process = world.rng.choice(world.processes)
        process.frozen, process.gil_held_until = True, world.now + HEARTBEAT_TIMEOUT_S + TICK_S
        world.train(3)
        assert world.counts["dropped steps"] == 0
        assert kinds(world) == ["stall"]


def test_a_dead_lighthouse_costs_nothing_and_its_successor_picks_the_job_up(jobs):
    for world in jobs():
        world.kill_lighthouse()
        world.train(3, within_s=A_FEW_STEPS_S)
        world.restart_lighthouse()
        world.recover()
        assert world.counts["dropped steps"] == 0
        assert set(kinds(world)) == {"join", "quorum"}


def test_a_frozen_lighthouse_costs_one_heartbeat_timeout(jobs):
    for world in jobs():
        world.lighthouse.frozen = True
        world.train(3, within_s=HEARTBEAT_TIMEOUT_S + TICK_S + A_FEW_STEPS_S)
        world.recover()
        assert world.counts["dropped steps"] <= len(world.processes)
        assert not {"death", "heal", "late"} & set(kinds(world))


def test_a_restarted_lighthouse_does_not_wait_for_a_member_that_cannot_reach_it(jobs):
    for world in jobs():
        world.kill_lighthouse()
        world.train(1)
        leader = world.replicas[0].ranks[0]
        world.run_until(lambda own=leader: own.connection is None, 0, "it sees the close")
        leader.cut = True
        world.restart_lighthouse()
        world.dial()
        world.train(3, within_s=A_FEW_STEPS_S)


def test_a_clean_leave_drops_no_step(jobs):
    for world in jobs():
        leaver, *others = world.replicas
        leaver.stop_at = leaver.ranks[0].weights.step + 2
        world.train(5, others, within_s=2 * TICK_S)
        assert world.counts["dropped steps"] == 0
        assert not {"death", "failure", "finished"} & set(kinds(world))


@pytest.mark.parametrize("cause", ["signal", "handler"])
def test_a_drain_drops_no_step_and_takes_one_at_most_or_two_with_a_handler(jobs, cause):
    for world in jobs(sharded=True):
        leaver, *others = world.replicas
        begun = max(process.passes + process.blocked for process in leaver.ranks)
        signalled = world.rng.choice(leaver.ranks)
        commits = signalled.commits
        signalled.sigterm(cause)
        world.train(6, others, within_s=2 * TICK_S)
        assert not leaver.alive and not leaver.saved
        extra = cause == "handler"
        assert signalled.commits >= commits + extra, "the script's loop gets to see its flag"
        assert leaver.departed[0] <= begun + 1 + extra
        assert world.counts["dropped steps"] == 0
        assert not {"death", "failure", "finished"} & set(kinds(world))


@pytest.mark.parametrize("min_replicas", [1, 3])
@pytest.mark.parametrize("cause", ["signal", "handler"])
def test_replacements_go_on_from_the_step_at_which_all_drained(jobs, cause, min_replicas):
    for world in jobs(sharded=True, min_replicas=min_replicas):
        leavers = list(world.replicas)
        for process in list(world.processes):
            process.sigterm(cause)
            for _ in range(world.rng.randrange(8)):
                world.move()
        # Each is replaced as it exits, mostly while another is still writing the checkpoint.
        world.run_until(lambda r=leavers: not all(x.alive for x in r), 3 * TIMEOUT_S, "one leaves")
        world.recover()
        last = max((replica.ranks[0].weights for replica in leavers), key=lambda w: w.step)
        assert not any(replica.alive for replica in leavers)
        assert all(process.weights.follows(last) for process in world.processes)
        assert not {"death", "regress", "finished"} & set(kinds(world))


def test_a_replica_that_drains_does_not_wait_for_its_heal_or_a_stuck_peer(jobs):
    for world in jobs():
        joiner = world.start(0)
        for process in joiner.ranks:
            process.mishap = "slow transfer"
        world.run_until(lambda j=joiner: j.ranks[0]._progress, 2 * TICK_S, "the heal begins")
        joiner.ranks[0].sigterm("handler")
        world.run_until(lambda j=joiner: not j.alive, 4 * TICK_S, "the joiner leaves")
        assert not joiner.saved

        world.train(2, world.replicas[1:])
        _, stuck, holder = world.replicas
        stuck.ranks[0].stuck_until = float("inf")
        world.work(40)
        holder.ranks[0].sigterm("signal")
        world.run_until(lambda h=holder: not h.alive, TIMEOUT_S + 4 * TICK_S, "the holder leaves")
        assert holder.saved


def test_a_second_job_is_refused_and_costs_the_first_nothing(jobs):
    for world in jobs():
        world.kill(world.replicas[0])
        world.train(2, world.replicas[1:])
        dropped = world.counts["dropped steps"]
        second = world.start(0, job="second")
        world.train(5, world.replicas[1:], within_s=A_FEW_STEPS_S)
        assert "serves the job 'job1'" in second.ranks[0].rank.ended.reason
        assert world.counts["dropped steps"] == dropped


def test_a_running_job_takes_a_restarted_lighthouse_back_from_a_second_one(jobs):
    for world in jobs():
        world.kill(world.replicas[0])
        first = world.replicas[1:]
        world.train(2, first)
        for replica in first:
            replica.ranks[0].cut = True
        world.restart_lighthouse()
        second = world.start(0, job="second")
        world.train(3, [second])
        world.mend()
        world.run_until(lambda s=second: not s.alive, 2 * HEARTBEAT_TIMEOUT_S, "the second ends")
        world.train(3, first)


def test_a_join_drops_no_step(jobs):
    for world in jobs():
        world.kill(world.replicas[0])
        world.train(2, world.replicas[1:])
        dropped = world.counts["dropped steps"]
        world.start(0)
        world.train(2, within_s=2 * TICK_S)
        assert world.counts["dropped steps"] == dropped


def test_an_hour_between_steps_costs_nobody_its_place_and_a_newcomer_joins_after_it():
    world = World(Shape(3, 2, interlude_every=5))
    world.recover()
    world.kill(world.replicas[0])
    veterans = world.replicas[1:]
    world.train(2, veterans)
    leaders = [replica.ranks[0] for replica in veterans]
    world.run_until(lambda: not any(p.aside for p in leaders), TIMEOUT_S, "a step")
    world.shape = replace(world.shape, interlude_s=3600.0)
    world.run_until(lambda: all(p.aside for p in leaders), TIMEOUT_S, "an interlude")
    world.events.clear()
    dropped, began = world.counts["dropped steps"], world.now
    world.run_until(lambda: world.now > began + 3000, 3600, "time passes")
    assert all(leader.aside for leader in leaders)
    world.shape = replace(world.shape, interlude_s=0.0)
    world.start(0)
    world.train(2, within_s=3600)
    assert world.counts["dropped steps"] == dropped
    assert set(kinds(world)) == {"join", "heal", "quorum"}


def test_with_no_fault_each_part_is_done_once(jobs):
    for world in jobs(interlude_every=2):
        before = world.counts.copy()
        world.train(8)
        done = world.counts - before
        assert 3 <= done["parts of once"] <= 5
        assert abs(done["parts of evaluate"] - PARTS * done["parts of once"]) <= PARTS


def test_a_heal_that_outlasts_every_timeout_takes_one_transfer(jobs):
    for world in jobs():
        for process in world.start(0).ranks:
            process.mishap = "slow transfer"
        assert world.train(2) > TIMEOUT_S
        assert [e.replica for e in world.events if e.kind == "heal"].count("r0") == 1


def test_a_finished_job_turns_latecomers_away_and_a_new_job_starts(jobs):
    for world in jobs():
        last = world.replicas[0].ranks[0].weights.step + 3
        for replica in world.replicas:
            replica.stop_at = last
        world.run_until(lambda w=world: not w.processes, 2 * TICK_S, "all leave at once")
        assert {p.weights.step for replica in world.replicas for p in replica.ranks} == {last}
        late = world.start(0)
        world.run_until(lambda w=world: not w.processes, 2 * TICK_S, "the latecomer ends")
        assert late.finished
        assert late.ranks[0].commits == 0
        world.recover()
        assert "regress" not in kinds(world)


@pytest.mark.parametrize("mishap", ["error", "collective", "transfer"])
def test_a_replica_that_always_fails_ends_and_the_others_train_on(jobs, mishap):
    world = next(jobs())
    sick, *others = world.start(0), *world.replicas[1:]
    sick.has_excuse, sick.ranks[-1].mishap, sick.ranks[-1].chronic = True, mishap, True
    world.run_until(lambda: not sick.alive, 30, "it gives up")
    assert any("giving up" in getattr(p.rank.ended, "reason", "") for p in sick.ranks)
    assert others[0].ranks[0].commits > 50
    world.train(2, others)


def test_an_audit_heals_the_damaged_replica_from_the_others(jobs):
    for world in jobs(audit_every=2):
        world.train(4)  # past the audits that a healed replica has no vote in
        damaged = world.rng.choice(world.processes)
        damaged.damage = 1
        world.recover()
        assert [process.damage for process in world.processes] == [0] * len(world.processes)
        assert [e.replica for e in world.events if e.kind == "audit"] == [damaged.replica.name]
