"""What `include/sequences` needs, to find the sequences among a step's rows."""

from dataclasses import dataclass

from trueno.graph.ops.sequences import default_starts, start_fault
from trueno.runtime.buffer import Buffer
from trueno.runtime.recorder import Recorder


@dataclass(frozen=True)
class Sequences:
    rows: int
    count: int
    starts: Buffer | None

    def buffers(self, recorder: Recorder) -> dict[str, Buffer]:
        starts = self.starts or recorder.table(default_starts(self.rows, self.count))
        return {"starts": starts, "fault": recorder.fault}

    def params(self, recorder: Recorder, op: str) -> dict[str, int]:
        check = recorder.check(start_fault(op), None)
        return {"rows": self.rows, "sequences": self.count, "start_check": check}

    def tiles(self, per_row: int, size: int) -> int:
        """The most tiles there can be, if each sequence and the padding start a new one."""
        return self.rows * per_row // size + self.count + 1
