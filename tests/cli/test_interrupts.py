import asyncio
import signal

import pytest

from trueno.cli.interrupts import run_until_interrupted


def test_ctrl_c_cancels_nothing_in_the_middle_of_a_callback():
    """`Event.set` asks a future whether it is done, and then sets it."""
    seen = []

    def set_with_a_signal_in_between(future):
        signal.raise_signal(signal.SIGINT)
        seen.append(future.done())

    async def wait():
        loop = asyncio.get_running_loop()
        loop.call_soon(set_with_a_signal_in_between, future := loop.create_future())
        try:
            await future
        finally:
            seen.append("cleaned up")

    with pytest.raises(KeyboardInterrupt):
        run_until_interrupted(wait())
    assert seen == [False, "cleaned up"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
