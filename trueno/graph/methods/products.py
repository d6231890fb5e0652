"""The methods for matrix products."""

from trueno.graph.methods.base import Builder, Id, queue
from trueno.graph.ops.products import GetRows, Matmul, MulMat


class ProductMethods(Builder[Id]):
    def matmul(self, a: Id, b: Id) -> Id:
        """a @ b, with batch axes that broadcast."""
        return queue(self, Matmul(), a, b)

    def mul_mat(self, x: Id, w: Id) -> Id:
        """x @ w.T, for `w` in any weight format."""
        return queue(self, MulMat(), x, w)

    def get_rows(self, w: Id, ids: Id) -> Id:
        """w[ids] as float32, for `w` in any weight format."""
        return queue(self, GetRows(), w, ids)
