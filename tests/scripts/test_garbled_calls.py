"""Fuzzes a script's host. One of a real loop's calls is spoilt, as a seed chooses. The job may then
end in any way, but no program may crash or hang."""

import math
import random
import re
import signal
import sys
from contextlib import suppress

import pytest
from google.protobuf.descriptor import FieldDescriptor

from regatta._loop.link import Link
from regatta.internal.host_pb2 import Call
from tests.scripts import joint
from tools.cluster import check_for_crash

pytestmark = pytest.mark.filterwarnings("ignore")

SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(4, 50))]
VALUES = {
    FieldDescriptor.CPPTYPE_INT32: [0, -1, 1, 7, 2**31 - 1],
    FieldDescriptor.CPPTYPE_INT64: [0, -1, 1, 7, 2**63 - 1],
    FieldDescriptor.CPPTYPE_UINT32: [0, 1, 7, 1000, 2**32 - 1],
    FieldDescriptor.CPPTYPE_UINT64: [0, 1, 7, 1000, 2**64 - 1],
    FieldDescriptor.CPPTYPE_DOUBLE: [0, -1, 1e308, math.inf, math.nan],
    FieldDescriptor.CPPTYPE_FLOAT: [0, -1, 1e38, math.inf, math.nan],
    FieldDescriptor.CPPTYPE_BOOL: [False, True],
    FieldDescriptor.CPPTYPE_ENUM: [0, 1, 2, 3, 99],
    FieldDescriptor.CPPTYPE_STRING: ["", "../x", "\0\n", "x" * 5000],
}


def spoil(message, draw):
    """Changes one field of the message, or of a message within it."""
    present = [field for field, _ in message.ListFields()]
    fields = present if present and draw.random() < 0.7 else message.DESCRIPTOR.fields
    if not fields:
        return
    field = draw.choice(fields)
    held = getattr(message, field.name)
    if field.message_type is None:
        value = draw.choice(VALUES[field.cpp_type])
        value = value.encode() if field.type == field.TYPE_BYTES else value
        if field.is_repeated:
            held[draw.randint(0, len(held)) :] = [value]
        else:
            setattr(message, field.name, value)
    elif field.message_type.GetOptions().map_entry or draw.random() < 0.15:
        message.ClearField(field.name)
    elif field.is_repeated:
        spoil(draw.choice(held) if held and draw.random() < 0.8 else held.add(), draw)
    else:
        held.SetInParent()
        spoil(held, draw)


def garbled_loop(run, seed, patience=0):
    """With a `patience`, the script gives up that many seconds after the spoilt call."""
    draw, real = random.Random(seed), Link.call
    # Calls that only wait come as often as the timing has it, so they are not counted.
    left = draw.randrange(16)

    def call(link, sent, raw=()):
        nonlocal left
        counts = sent.WhichOneof("kind") not in ("poll", "tick")
        left -= counts
        if counts and left == -1:
            sent = Call.FromString(sent.SerializeToString())
            spoil(sent, draw)
            print("spoilt:", str(sent)[-400:], file=sys.stderr, flush=True)
            if patience:
                signal.signal(signal.SIGALRM, lambda *_: sys.exit(1))
                signal.alarm(patience)
        return real(link, sent, raw)

    with pytest.MonkeyPatch.context() as patch, suppress(Exception, SystemExit):
        patch.setattr(Link, "call", call)
        joint.train(run)
        run.close()
    if patience:
        signal.alarm(0)
    with suppress(Exception, SystemExit):
        run.close()


def crashing_loop(run):
    run._alone.send_signal(signal.SIGSEGV)
    joint.train(run)


def check(log):
    assert "spoilt:" in log, log
    check_for_crash(log)
    # The signals of a crash: SIGILL, SIGABRT, SIGBUS, SIGFPE and SIGSEGV.
    assert not re.search(r"killed by signal (4|6|7|8|11)\b", log), log


def test_a_crash_of_the_host_would_be_noticed(ranks):
    ranks.launch(1, {"ddp": {}}, crashing_loop)
    # A sanitizer catches the signal, and reports it in its own words.
    with pytest.raises(AssertionError, match=r"killed by signal 11|Sanitizer: SEGV"):
        check("spoilt: nothing\n" + ranks.logs)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("strategy", ["fedavg", "diloco"])
def test_on_the_hub(alone, capfd, strategy, seed):
    run = alone.init({strategy: {"rounds": 3}}, 2, timeouts={"stall": "3s"})
    garbled_loop(run, f"{strategy}{seed}")
    check(capfd.readouterr().err)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_in_a_mesh(ranks, strategy, seed):
    # After a wrong call, the script may wait for bytes that never come, and no watchdog ends a
    # launch's script.
    options = {"seed": f"{strategy}{seed}", "patience": 6}
    ranks.launch(1, {strategy: {"epochs": 3}}, garbled_loop, options, timeouts={"stall": "3s"})
    check(ranks.logs)
