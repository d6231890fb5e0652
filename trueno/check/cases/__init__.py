"""What `trueno check` runs: every op, every weight format in each kernel, and the fused forms.

Sizes are odd where they may be, so that the last workgroup of each kernel is partly empty.
"""

from trueno.check.case import Case
from trueno.check.cases import attention, images, products, sampling, tensors


def all_cases() -> list[Case]:
    families = (attention, images, products, sampling, tensors)
    return [case for family in families for case in family.cases()]
