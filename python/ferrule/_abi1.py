"""All that a generated module of library ABI version 1 imports. Built libraries depend on these names and
their signatures, so they can only be added to."""

import re
from builtins import RuntimeError as CallError
from collections.abc import Sequence
from typing import Any as Value
from typing import overload

from torch.compiler import is_dynamo_compiling as compiling

from ferrule._torch.definition import Formula
from ferrule._torch.library import Library, Overloads, check_outs
from ferrule._torch.operator import TWIN_PREFIX
from ferrule._torch.private import script_as, watched
from ferrule._torch.signature import tensors
from ferrule._torch.symbolic import (
    among,
    assume,
    both,
    broadcast,
    choose,
    counting,
    dtype,
    each,
    either,
    empty,
    every,
    given,
    is_pow2,
    item,
    lazy_size,
    least,
    length,
    like,
    maybe,
    most,
    needs,
    negate,
    prod,
    promote,
    run,
    shape,
    total,
    unbacked,
)

__all__ = [
    "CallError",
    "Formula",
    "Library",
    "Overloads",
    "Sequence",
    "Value",
    "among",
    "assume",
    "both",
    "broadcast",
    "check_outs",
    "choose",
    "compiling",
    "counting",
    "dtype",
    "each",
    "either",
    "empty",
    "every",
    "given",
    "is_pow2",
    "item",
    "lazy_size",
    "least",
    "length",
    "like",
    "maybe",
    "most",
    "needs",
    "negate",
    "overload",
    "prod",
    "promote",
    "run",
    "script_as",
    "shape",
    "tensors",
    "total",
    "twin_refused",
    "unbacked",
    "watched",
]


def twin_refused(error: RuntimeError) -> bool:
    """How modules of version 1 ask `not Operator.converts(...)`. They pass nothing but PyTorch's error."""
    return re.match(rf"{TWIN_PREFIX}\w+::\w+\(\) ", str(error)) is not None
