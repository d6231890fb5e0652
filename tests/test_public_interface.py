"""The released names and signatures. A line of public_interface.txt may be added, but one that
changes or goes breaks users' programs, unless it only gains an optional argument.

To record additions:  python -m tests.support.interface
"""

from tests.support import interface


def test_the_public_interface_is_the_recorded_one():
    recorded = interface.RECORD.read_text("utf-8").splitlines()
    assert interface.record().splitlines() == recorded
    assert {"Buffer.shape", "llm.Model.tokenizer", "Device.dispatcher_type"} <= set(recorded)


def test_the_manuals_reference_is_the_docstrings():
    assert interface.reference() == interface.REFERENCE.read_text("utf-8")
