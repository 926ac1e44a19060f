"""The message decoder on real, mutated and arbitrary bytes, and the machines on what it admits."""

from typing import Annotated, get_args, get_origin

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ftrt.coord import messages as m
from ftrt.coord import wire
from ftrt.coord.machines.job import LighthouseSettings
from ftrt.coord.machines.lighthouse import Lighthouse
from ftrt.coord.machines.replica import LIGHTHOUSE, Replica
from ftrt.coord.version import Version

ANY = m.FromReplica | m.ToReplica | m.FromRank | m.ToRank
decode = wire.Decoder(ANY).decode
VERSION = Version(12, 2**62, 3, 2**61)
ROSTER = m.Roster("0123-3", 3, "127.0.0.1:5", ("a", "b"), ("replica_0", "réplique"))

# Few values, so that messages refer to each other, and very large ones.
names = st.sampled_from(["a", "b", "L-1", "L-2", ""])
PLAIN = {
    int: st.sampled_from([0, 1, 1, 2, 2, 3, 2**61]),
    float: st.sampled_from([0.0, 1.0, 1e15]),
    str: names,
    bool: st.booleans(),
    type(None): st.none(),
    m.FaultKind: st.sampled_from(get_args(m.FaultKind)),
    m.RemarkKind: st.sampled_from(get_args(m.RemarkKind)),
    m.ReportKind: st.sampled_from(get_args(m.ReportKind)),
    m.Need: st.sampled_from(get_args(m.Need)),
    m.DrainCause: st.sampled_from(get_args(m.DrainCause)),
    m.Roster: st.lists(names, min_size=1, max_size=3)
    .map(tuple)
    .flatmap(lambda k: st.builds(m.Roster, names, values(int), names, st.just(k), st.just(k))),
}


def values(kind):
    if kind in (m.Parts, m.BatchCount):
        return st.sampled_from([1, 2, m.MAX_PARTS])
    if get_origin(kind) is Annotated:
        return values(get_args(kind)[0])
    if kind in PLAIN:
        return PLAIN[kind]
    if get_origin(kind) is tuple and ... not in get_args(kind):
        return st.tuples(*map(values, get_args(kind)))
    if get_origin(kind) is tuple:
        return st.lists(values(get_args(kind)[0]), max_size=2).map(tuple)
    if get_args(kind):
        return st.one_of(*map(values, get_args(kind)))
    return st.builds(kind, *(values(field.type) for field in msgspec.structs.fields(kind)))


def is_refused_or_a_message(frame):
    try:
        message = decode(frame)
    except wire.Malformed as error:
        assert len(str(error)) < 300
    else:
        assert isinstance(message, ANY)
        assert decode(wire.encode(message)) == message


@given(values(ANY))
def test_every_message_arrives_as_it_was_sent(message):
    assert decode(wire.encode(message)) == message


@settings(max_examples=300)
@given(
    values(ANY), st.lists(st.tuples(st.integers(0, 200), st.integers(0, 3), st.binary(max_size=5)))
)
def test_a_mutated_message(message, edits):
    frame = bytearray(wire.encode(message))
    for place, removed, inserted in edits[:3]:
        start = 5 + place % (len(frame) - 4)
        frame[start : start + removed] = inserted
    is_refused_or_a_message(bytes(frame))


@given(st.binary(), st.booleans())
def test_arbitrary_bytes(body, tagged):
    is_refused_or_a_message(wire.encode(m.Die())[:5] * tagged + body)


@pytest.mark.parametrize(
    "message",
    [
        m.Hello(m.Profile("a", "replica_0"), ROSTER, 4, VERSION, True),
        m.Ask(9, VERSION, True, metadata=("http://x",), fault=m.Fault("own", "no")),
        m.Receive(9, ROSTER, VERSION, ("http://x",), False, True),
    ],
    ids=lambda message: type(message).__name__,
)
def test_every_truncation_and_every_change_of_one_byte(message):
    frame = wire.encode(message)
    for place in range(len(frame)):
        with pytest.raises(wire.Malformed):
            decode(frame[:place])
        for byte in range(256):
            is_refused_or_a_message(frame[:place] + bytes([byte]) + frame[place + 1 :])


def raw(body):
    return wire.encode(m.Die())[:5] + body


@pytest.mark.parametrize(
    "frame",
    [
        wire.encode(m.Withdraw(-1)),
        wire.encode(m.Withdraw(2**63)),
        wire.encode(m.Ask(1, None, True, waited_s=float("nan"))),
        wire.encode(m.Hello(m.Profile("k" * (m.MAX_NAME_LENGTH + 1), "name"))),
        wire.encode(m.Leave(False, "c" * (m.MAX_CAUSE_LENGTH + 1))),
        wire.encode(m.Ask(1, None, True, metadata=("",) * (m.MAX_RANKS + 1))),
        raw(msgspec.msgpack.encode(["Send", 1, ["id", 1, "", ["a", "b"], ["one name"]]])),
        raw(msgspec.msgpack.encode(["Send", 1, ["id", 1, "", [], []]])),
        raw(b"\x94\xa7Receive\x01\xdd\xff\xff\xff\xff"),
        raw(b"\x93\xa5Blame\xdb\xff\xff\xff\xff"),
        raw(b"\x92\xa3Die" + b"\x91" * 1_000_000),
        wire.encode(m.Die()) + b"\x00",
    ],
    ids=range(12),
)
def test_what_is_out_of_bounds_is_refused(frame):
    with pytest.raises(wire.Malformed):
        decode(frame)


def test_a_message_for_someone_else_is_refused():
    with pytest.raises(wire.Malformed):
        wire.Decoder(m.FromReplica).decode(wire.encode(m.Die()))


def test_another_protocol_version_is_named():
    with pytest.raises(wire.OtherProtocol, match=f"version 200 met version {wire.PROTOCOL}"):
        decode(b"ftrt\xc8" + wire.encode(m.Die())[5:])


def test_a_cause_of_any_length_or_encoding_can_be_sent():
    fail = m.Fail("id", m.Fault.of("own", "\udc80é" * m.MAX_CAUSE_LENGTH))
    assert decode(wire.encode(fail)) == fail


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([b"1", b"2", b"3"]), values(m.FromReplica | None) | values(m.Ask)
        ),
        min_size=10,
        max_size=30,
    )
)
def test_the_lighthouse_survives_any_messages_and_its_replies_can_be_read(script):
    lighthouse = Lighthouse(LighthouseSettings(1, 1.0, 2.0, 0.0), "L", 0.0)
    for peer, key in ((b"1", "a"), (b"2", "b")):
        lighthouse.receive(peer, m.Hello(m.Profile(key, key)), 0.0)
    for count, (peer, message) in enumerate(script):
        now = count / 2
        if message is None:
            replies = lighthouse.disconnected(peer, now)
        else:
            replies = lighthouse.receive(peer, message, now)
        for _, reply in replies + lighthouse.tick(now):
            assert decode(wire.encode(reply)) == reply


@settings(max_examples=100)
@given(
    st.lists(
        st.tuples(st.sampled_from([0, 1]), values(m.FromRank) | values(m.Ask))
        | st.tuples(st.just(LIGHTHOUSE), values(m.ToReplica)),
        min_size=10,
        max_size=30,
    )
)
def test_the_manager_server_survives_any_messages_and_its_replies_can_be_read(script):
    replica = Replica(m.Profile("a", "a"), 2)
    replica.lighthouse_connected()
    for rank in (0, 1):
        replica.from_rank(rank, m.Join(rank, 2, "a", "key"))
    for sender, message in script:
        if sender == LIGHTHOUSE:
            replies = replica.from_lighthouse(message)
        else:
            replies = replica.from_rank(sender, message)
        for _, reply in replies + replica.tick(0.0):
            assert decode(wire.encode(reply)) == reply
