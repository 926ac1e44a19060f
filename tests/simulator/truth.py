"""What is really in each rank's memory, and the promises checked against that.

Nothing here looks at a version's hash, or inside the machines.
"""

from ftrt.coord.messages import Ask, Finished, Hello, Leave, Receive, Train


class BrokenPromise(AssertionError):
    pass


def require(condition, promise):
    if not condition:
        raise BrokenPromise(promise)


class Weights:
    """A sequence of updates. Equal sequences are the same object."""

    def __init__(self, name, parent=None, origin=0):
        self.name, self.parent = name, parent
        self.step = parent.step + 1 if parent else 0
        self.origin = origin
        """Which lighthouse, counting from 1, this history began under."""
        self._next = {}

    def __repr__(self):
        return f"<{self.step}:{self.name}>"

    def after(self, update, origin):
        # A first step that is skipped under two lighthouses begins two histories.
        if (key := (update, self.origin or origin)) not in self._next:
            self._next[key] = Weights(update, self, self.origin or origin)
        return self._next[key]

    def at(self, step):
        weights = self
        while weights.step > step:
            weights = weights.parent
        return weights

    def follows(self, other):
        return self.at(other.step) is other


GARBAGE = Weights("half overwritten")


class Witness:
    """Checks one lighthouse by what goes in and out of it."""

    def __init__(self, world, number):
        self._world, self._number = world, number
        self.latest = None
        """The weights of the last attempt that it began."""
        self.began = set()
        self._peers = {}
        self._holders = set()
        """The replicas that trained on `latest` and that it has no reason to think gone."""
        self._answered = set()
        self._warned = self._all_committed = False

    def heard(self, connection, message):
        """`message` is None if the connection has ended."""
        replica, serial = connection.client.replica, int(connection.peer)
        if isinstance(message, Hello):
            self._peers[replica] = max(self._peers.get(replica, 0), serial)
        invalid = isinstance(message, Ask) and message.version is None
        if self._peers.get(replica) == serial and (
            invalid or message is None or isinstance(message, Leave)
        ):
            self._holders.discard(replica)
        if isinstance(message, Ask) and message.turn >= replica.heard_turn:
            replica.heard_turn, replica.heard_invalid = message.turn, invalid

    def said(self, outgoing, events):
        world = self._world
        warned = {event.replica for event in events if event.kind == "regress"}
        self._warned = self._warned or bool(warned)
        if any(event.kind == "finished" for event in events):
            require(world.counts["clean leaves"], "a job finishes only by a clean leave")
            self.latest, self.began = None, set()
        if any(event.text.startswith("picked up") for event in events):
            self.began = set()
        for connection, message in outgoing:
            if isinstance(message, Train | Receive):
                replica = connection.client.replica
                if (replica, message) in self._answered:
                    continue
                self._answered.add((replica, message))
                if isinstance(message, Train):
                    self._train(replica, message)
                else:
                    self._receive(replica, message, warned)
            elif isinstance(message, Finished):
                world.counts["told finished"] += 1

    def _train(self, replica, train):
        latest, weights = self.latest, replica.asked_with[train.turn]
        if train.roster is not None:
            self._world.truth.roster(train.roster)
        if latest is not None and weights.step < latest.step:
            if train.unchecked:
                return  # the slower member of an attempt that has since been overtaken
            require(self._warned, "7: a step backwards is an event")
            older = latest.origin == self._number and weights.origin != self._number
            # The promise's exception: a single step that only part of a quorum committed.
            partial = weights is latest.parent and not self._all_committed
            kept = older or partial or not self._holders
            require(kept, "7: progress is kept while a holder is there")
            self._world.counts["steps backwards"] += 1
            self.began = {begun for begun in self.began if begun.step < weights.step}
        if weights is not latest:
            self._holders = set()
            self.began = {begun for begun in self.began if begun.step != weights.step} | {weights}
        self._all_committed = not train.unchecked or (weights is latest and self._all_committed)
        self.latest = weights
        self._holders.add(replica)
        self._warned = self._warned and train.unchecked

    def _receive(self, joiner, receive, warned):
        world = self._world
        world.truth.roster(receive.roster, heal=True)
        donor = world.by_key[receive.roster.keys[0]]
        new, old = donor.asked_with[donor.heard_turn], joiner.asked_with[receive.turn]
        if old is GARBAGE or old.step == 0 or joiner.heard_invalid:
            return
        if not new.follows(old):
            knowable = old.step >= new.step or new.at(old.step) in self.began
            require(not knowable or joiner.name in warned, "7: a lost history is an event")
            world.counts["lost histories"] += 1
        newcomers = new.origin == self._number and old.origin < self._number and old.step > 1
        # A checkpoint does not say under which lighthouse its history began.
        require(not newcomers or world.counts["resumes"], "8: newcomers overwrite the real history")
        if receive.in_place:
            spare = any(
                other is not donor
                and other is not joiner
                and other.asked_with.get(other.heard_turn) is new
                for other in world.by_key.values()
            )
            require(spare, "7: a heal in place needs a second holder")


class Truth:
    """Checks what the ranks do."""

    def __init__(self, world):
        self._world = world
        self._rosters = {}
        self._attempts = {}
        self._formed = {}
        self._forked = False
        """A majority lost its state, so a second history could begin and the first come back."""
        self._established = (-1, 0), None, []
        """When a whole quorum last reduced, over which weights, and its replicas."""

    def roster(self, roster, heal=False):
        self._formed.setdefault(roster.id, len(self._formed))
        require(self._rosters.setdefault(roster.id, roster) == roster, "8: no key is used twice")
        jobs = {self._world.by_key[key].job for key in roster.keys}
        require(len(jobs) == 1, "two jobs never train together or heal each other")
        enough = len(roster.keys) >= self._world.shape.min_replicas
        require(heal or enough, "a quorum has min_replicas")

    def trains(self, process, train, forward):
        """`forward` is what its forward pass ran on."""
        weights = process.weights
        require(weights is not GARBAGE, "1: an invalid replica never trains")
        require(forward is weights, "2: state moves only between steps")
        require(process.rank.version.step == weights.step, "1: the step number is the true one")
        first = self._attempts.setdefault((train.quorum_id, train.attempt), weights)
        require(first is weights, f"1: {first} and {weights} train together")

    def reduced(self, quorum_id, entries):
        """`entries` maps each member's process to its weights."""
        weights, *others = entries.values()
        require(all(other is weights for other in others), "1: a reduction over other weights")
        when = self._formed[quorum_id], weights.step
        last_when, last, members = self._established
        if when <= last_when:
            return  # a latecomer to a reduction that the others have given up
        shape = self._world.shape
        if 2 * shape.min_replicas > shape.replicas and members and not weights.follows(last):
            self._forked = self._forked or any(replica.lost_state for replica in members)
            newcomers = 0 < weights.origin < last.origin
            require(self._forked or newcomers, f"7: one history, but {last} and then {weights}")
        self._established = when, weights, [process.replica for process in entries]

    def commits(self, process, turn):
        votes = process.replica.votes.get(turn, ())
        require(len(votes) == len(process.replica.ranks), "4: a commit needs every rank's vote")

    def ends(self, process, reason):
        replica = process.replica
        hopeless = self._world.seconds_apart > 24 and "giving up" in reason.reason
        seems_dead = replica.link_closed and "died" in reason.reason
        jobs = {other.job for other in self._world.by_key.values()}
        turned_away = len(jobs) > 1 and "the lighthouse serves" in reason.reason
        require(
            replica.has_excuse or seems_dead or hopeless or turned_away,
            f"6: {process} ended through no fault of its own: {reason}",
        )
