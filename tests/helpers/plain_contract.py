"""The contract language as the manual states it, with nothing of Ferrule's in it."""

import ast
import functools
import math
import operator
import re

import torch

ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    "cdiv": lambda a, b: -(-a // b),
    "min": min,
    "max": max,
}
COMPARISONS = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


class Refused(Exception):
    pass


class Unspecified(Exception):
    """Whether the expression needs an absent optional depends on the order of its parts."""


class Absent(Exception):
    pass


def demand(condition):
    if not condition:
        raise Refused


def pairs(a, b):
    count = len(a if isinstance(a, tuple) else b)
    return zip(*(side if isinstance(side, tuple) else (side,) * count for side in (a, b)), strict=True)


def arithmetic(name, a, b):
    if isinstance(a, tuple) or isinstance(b, tuple):
        return tuple(arithmetic(name, x, y) for x, y in pairs(a, b))
    result = ARITHMETIC[name](a, b)
    demand(-(2**63) <= result < 2**63)
    return result


def compare(kind, a, b):
    if kind in (ast.In, ast.NotIn):
        return (a in b) == (kind is ast.In)
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) != len(b):
        return False
    if isinstance(a, tuple) or isinstance(b, tuple):
        return all(COMPARISONS[kind](x, y) for x, y in pairs(a, b))
    return COMPARISONS[kind](a, b)


def call(name, values):
    if name in ARITHMETIC:
        return functools.reduce(functools.partial(arithmetic, name), values if len(values) > 1 else values[0])
    return {
        "len": len,
        "prod": lambda items: arithmetic(ast.Add, math.prod(items), 0),
        "is_pow2": lambda n: n > 0 and n & (n - 1) == 0,
        "broadcast": lambda *shapes: tuple(torch.broadcast_shapes(*shapes)),
        "promote": torch.result_type,
    }[name](*values)


def interpret(node, names):
    value = functools.partial(interpret, names=names)
    match node:
        case ast.Constant():
            return node.value
        case ast.Name(id=name):
            if names.get(name, 0) is None:
                raise Absent
            return names[name] if name in names else getattr(torch, name)
        case ast.Attribute():
            found = getattr(value(node.value), node.attr)
            return tuple(found) if node.attr == "shape" else found
        case ast.Tuple():
            return tuple(map(value, node.elts))
        case ast.Subscript():
            return value(node.value)[value(node.slice)]
        case ast.Slice():
            return slice(node.lower and value(node.lower), node.upper and value(node.upper))
        case ast.BinOp():
            return arithmetic(type(node.op), value(node.left), value(node.right))
        case ast.UnaryOp(op=ast.USub()):
            return arithmetic(ast.Sub, 0, value(node.operand))
        case ast.UnaryOp(op=ast.Not()):
            return not value(node.operand)
        case ast.BoolOp():
            return (all if isinstance(node.op, ast.And) else any)(map(value, node.values))
        case ast.IfExp():
            return value(node.body if value(node.test) else node.orelse)
        case ast.Compare(ops=[ast.Is() | ast.IsNot() as kind]):
            return (names[node.left.id] is None) == isinstance(kind, ast.Is)
        case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[ast.Tuple() as items]) if any(
            names.get(getattr(part, "id", ""), 0) is None for part in ast.walk(items)
        ):
            raise Unspecified
        case ast.Compare():
            sides = [node.left, *node.comparators]
            return all(compare(type(o), value(sides[i]), value(sides[i + 1])) for i, o in enumerate(node.ops))
    return call(node.func.id, list(map(value, node.args)))


def evaluate(text, names):
    """None if it needs an optional that is absent."""
    try:
        return interpret(ast.parse(text.replace("...", "ellipsis"), mode="eval").body, names)
    except Absent:
        return None
    except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError, Refused):
        if any(names.get(word, 0) is None for word in re.findall(r"\b\w+\b(?! is )", text)):
            raise Unspecified from None
        raise Refused from None


def is_run(dim):
    return dim.startswith(("*", "..."))


def run_name(dim):
    return "ellipsis" if dim == "..." else dim[1:]


def sizes_of(dims, names):
    sizes = []
    for dim in dims:
        size = evaluate(run_name(dim) if is_run(dim) else re.sub(r"\|1$| @ \w+$", "", dim), names)
        sizes += size if is_run(dim) else [size]
    return sizes


def match_form(dims, shape, names):
    """Binds the new names, and gives the sizes that the kernel sees."""
    if any("@" in dim for dim in dims):
        size, axis = dims[1].split(" @ ")
        demand(-len(shape) <= names[axis] < len(shape))
        at = names[axis] = names[axis] % len(shape)
        names |= {run_name(dims[0]): shape[:at], size: shape[at], run_name(dims[2]): shape[at + 1 :]}
        return shape
    lengths = [
        (len(names[run_name(dim)]) if run_name(dim) in names else None) if is_run(dim) else 1 for dim in dims
    ]
    spare = len(shape) - sum(filter(None, lengths))
    demand(spare >= 0 if None in lengths else spare == 0)
    seen, rest = [], shape
    for dim, length in zip(dims, lengths, strict=True):
        length = spare if length is None else length
        own, rest = rest[:length], rest[length:]
        factor = re.fullmatch(r"(\w+) \* (\w+)", dim)
        if is_run(dim):
            demand(dim == "*_" or names.setdefault(run_name(dim), own) == own)
        elif dim.endswith("|1"):
            demand(own[0] in (1, names[dim[:-2]]) and names[dim[:-2]] >= 0)
            own = (names[dim[:-2]],)
        elif dim.isidentifier():
            if dim != "_" and names.get(dim) is None:
                names[dim] = own[0]
            demand(dim == "_" or names[dim] == own[0])
        elif factor and factor[1] not in names:
            demand(names[factor[2]] > 0 and own[0] % names[factor[2]] == 0)
            names[factor[1]] = own[0] // names[factor[2]]
        else:
            demand(evaluate(dim, names) == own[0])
        seen += own
    return tuple(seen)


def match_tensor(pattern, tensor, names, types):
    """Gives the tensor as the kernel sees it, before any `as`."""
    dtype, forms = pattern["dtype"], pattern["forms"]
    if dtype in types and dtype not in names:
        demand(types[dtype] == "any" or tensor.dtype in [evaluate(name, names) for name in types[dtype]])
        names[dtype] = tensor.dtype
    demand(dtype == "any" or tensor.dtype == evaluate(dtype, names))
    if len(forms) == 1:
        return tensor.expand(match_form(forms[0], tuple(tensor.shape), names))
    fitting = [form for form in forms if len(form) == tensor.ndim]
    demand(fitting)
    match_form(fitting[0], tuple(tensor.shape), names)
    return tensor.reshape(sizes_of(forms[0], names))


def describe_result(pattern, names):
    sizes, layout = sizes_of(pattern["forms"][0], names), pattern["layout"]
    demand(all(size >= 0 for size in sizes))
    last = layout == "channels_last"
    if layout.startswith("like"):
        model = names[layout[5:-1]]
        order = channels_last_order(model.ndim)
        last = not model.is_contiguous() and model.permute(order).is_contiguous()
    order = channels_last_order(len(sizes)) if last else list(range(len(sizes)))
    strides = torch.empty_permuted(sizes, order, device="meta").stride()
    if layout.startswith("strides"):
        strides = evaluate(layout[8:-1], names)
    return evaluate(pattern["dtype"], names), tuple(sizes), strides


def channels_last_order(rank):
    return {3: [1, 2, 0], 4: [0, 2, 3, 1], 5: [0, 2, 3, 4, 1]}.get(rank, list(range(rank)))


def check(entry, arguments, elements=True):
    """Gives the value of each name, and each argument's tensors as the kernel sees them. Or raises Refused."""
    names = {name: tuple(v) if isinstance(v, list) else v for name, v in arguments.items()}
    seen = {}
    for name, pattern in entry.patterns.items():
        given = arguments[name] if isinstance(arguments[name], list) else [arguments[name]]
        seen[name] = [match_tensor(pattern, t, names, entry.types) for t in given if t is not None]
        if not seen[name]:
            names = dict.fromkeys(filter(str.isidentifier, pattern["forms"][0])) | names
    for key, text in (entry.computed_types | entry.lets).items():
        value, targets = evaluate(text, names), key.split(", ")
        if len(targets) > 1:
            demand(value is None or len(value) == len(targets))
        names |= zip(targets, value if len(targets) > 1 and value else [value] * len(targets), strict=True)
    demand(all(evaluate(text, names) is not False for text in entry.clauses))
    for name, pattern in entry.patterns.items():
        if "as" in pattern:
            dtype, dims = pattern["as"]
            seen[name] = [seen[name][0].to(evaluate(dtype, names)).expand(sizes_of(dims, names))]
    for name, text in entry.element_clauses.items() if elements else ():
        demand(all(evaluate(text, names | {name: n}) is not False for n in names[name].flatten().tolist()))
    return names, seen
