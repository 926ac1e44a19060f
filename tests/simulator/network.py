"""Connections as the sockets present them: in order, until a break loses the rest."""

from collections import deque

HEARTBEAT_TIMEOUT_S = 2.0
TICK_S = 0.5
CLOSED = "closed"


class Pipe:
    """One direction of a connection, and the end that reads it."""

    def __init__(self, connection, reader, on_message, on_lost):
        self.connection, self.reader = connection, reader
        self.on_message, self.on_lost = on_message, on_lost
        self.queue = deque()
        self.open = True
        self.held_until = 0.0
        self.last = None
        self.back = None

    def __repr__(self):
        return f"{self.back.reader} -> {self.reader} #{self.connection.peer.decode()}"

    def send(self, message):
        if self.open and self.back.open and not self.connection.severed:
            self.queue.append(message)

    def flows(self, now):
        return not (self.reader.frozen or self.connection.client.cut or now < self.held_until)

    def move(self):
        message = self.queue.popleft()
        if self.reader.world.trace is not None:
            self.reader.world.log(f"{self}: {message}")
        if message is CLOSED:
            self.hang_up(silent=False)
        else:
            self.last = message
            self.on_message(self.connection, message)

    def close(self):
        """The reader closes its socket. What it has already written may still arrive."""
        self.back.send(CLOSED)
        self.open = False
        self.queue.clear()

    def hang_up(self, silent):
        self.close()
        self.on_lost(self.connection, silent)


class Connection:
    def __init__(self, peer, client, server):
        self.peer, self.client, self.server = peer, client, server
        self.up = Pipe(self, server, server.from_client, server.client_lost)
        self.down = Pipe(self, client, client.from_server, client.server_lost)
        self.up.back, self.down.back = self.down, self.up
        self.severed = False
        self.silent_s = 0.0

    def sever(self, rng, noticed):
        """Lose a suffix each way. The `noticed` pipes end in a close, the others in silence."""
        for pipe in (self.up, self.down):
            for _ in range(rng.randint(0, len(pipe.queue))):
                pipe.queue.pop()
            if pipe in noticed and pipe.open:
                pipe.queue.append(CLOSED)
        self.severed = True

    def tick(self, rng):
        client, server = self.client, self.server
        alive = self.up.open and self.down.open
        frozen = client.frozen or server.frozen
        if frozen:
            frozen = any(end.frozen and end.gil_held_until is None for end in (client, server))
        if alive and not (self.severed or client.cut or frozen):
            self.silent_s = 0.0
            return
        self.silent_s += TICK_S
        for pipe in (self.up, self.down):
            # Each side notices at its own time, within one tick of the timeout.
            early_s = TICK_S * (rng.random() < 0.5)
            due = self.silent_s + early_s > HEARTBEAT_TIMEOUT_S
            if due and pipe.open and not pipe.reader.frozen:
                pipe.reader.world.log(f"{pipe}: silent")
                pipe.hang_up(silent=True)
