"""The code that takes a product's sums to its result. `lowering/epilogue.py` names the slots."""

from dataclasses import dataclass

from trueno.backends.cpu.kernels.floats import prefetch_next_panel
from trueno.backends.cpu.kernels.sources import ProductTask
from trueno.backends.cpu.llvm.code import Code
from trueno.backends.cpu.llvm.printer import applied
from trueno.backends.cpu.llvm.values import Pointer, Value
from trueno.kernels.lowering.epilogue import EpilogueForm


@dataclass(frozen=True)
class EpilogueWriter:
    #: How the names of its slots start.
    name: str
    form: EpilogueForm
    #: Whether a term has a row for each matrix, as the biases of experts do.
    terms_by_matrix: bool = False

    def finish(
        self, code: Code, task: ProductTask, sums: Pointer, gate: Pointer | None = None
    ) -> None:
        """`sums` and `gate` are (tokens, a panel). A gate's own results replace its sums."""
        panel = code.processor.panel
        # Each term's row for the current token. Counting saves a division for each token.
        rows = {
            term: code.variable(
                task.matrix if self.terms_by_matrix else task.out_row % self._period(code, term)
            )
            for term, _ in self.form.terms
        }
        for token in code.range(0, task.tokens):
            values = {"value": (sums + token * panel).load(panel)}
            if self.form.gated:
                assert gate
                values["gate"] = (gate + token * panel).load(panel)
            for term, by_column in self.form.terms:
                row = rows[term]
                values[term] = self._load(code, task, term, row.value, by_column)
                if not self.terms_by_matrix:
                    row.value = (row.value + 1 < self._period(code, term)).where(row.value + 1, 0)

            result = self._result(code, values).splat(panel)
            if self.form.stores:
                out = code.buffer(f"{self.name}_out") + task.column
                out += (task.out_row + token) * task.columns
                prefetch_next_panel(code, out)
                code.store(out, result, task.columns - task.column)
            else:
                sums[token * panel] = result

    def _period(self, code: Code, term: str) -> Value:
        return code.integer(f"{self.name}_{term}_period")

    def _load(self, code: Code, task: ProductTask, term: str, row: Value, by_column: bool) -> Value:
        values = code.buffer(f"{self.name}_{term}")
        if not by_column:
            return values[row]
        values += row * task.columns + task.column
        prefetch_next_panel(code, values)
        return values.load(code.processor.panel)

    def _result(self, code: Code, values: dict[str, Value]) -> Value:
        if self.form.adds:
            values["value"] += values["addend"]
        if self.form.function is None:
            return values["value"]
        return applied(code, self.form.function, [values[name] for name in self.form.arguments])
