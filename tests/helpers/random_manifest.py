"""Random valid entries over the contract language, arguments for them, and kernels that report what they see."""

import json
import random
import re

import torch

from plain_contract import channels_last_order, evaluate, sizes_of

DTYPES = {"float32": "float", "float64": "double", "int32": "int32_t", "int64": "int64_t"}
NUMBERS = "SymInt n, int m, int? k, int[] ks, int[2] pair, bool flag, float f, str mode, ScalarType? d"
REPORT_SIZE = 256

PRELUDE = f"""\
#include "NS.h"
#define FOR_DTYPE(t, DO) \\
    {" ".join(f"if ((t)->dtype == FR_{name.upper()}) {{ DO({kind}); }}" for name, kind in DTYPES.items())}
#define AT(type) *(type *)fr_at(t, fr_offset(t, t->rank, i))
#define GET(type) sum += (i + 1) * (int64_t)AT(type)
#define PUT(type) AT(type) = (type)i
static int64_t *next;
static void note(int64_t n) {{ *next++ = n; }}
static void note_list(fr_ints list) {{
    note(list.size);
    for (int64_t i = 0; i < list.size; i++) note(list.data[i]);
}}
static void note_dtype(fr_dtype d) {{ note(fr_dtype_size(d) * (fr_dtype_name(d)[0] == 'f' ? -1 : 1)); }}
static void note_tensor(const fr_tensor *t) {{
    int64_t sum = 0;
    for (int64_t i = 0; i < fr_numel(t); i++) {{ FOR_DTYPE(t, GET) }}
    note_dtype(t->dtype), note_list(fr_shape(t)), note(sum);
}}
static void number(const fr_tensor *t) {{
    for (int64_t i = 0; i < fr_numel(t); i++) {{ FOR_DTYPE(t, PUT) }}
}}
"""


def noted(value):
    """What the prelude's functions write for it."""
    if isinstance(value, torch.dtype):
        return [value.itemsize * (-1 if value.is_floating_point else 1)]
    if isinstance(value, torch.Tensor):
        total = (value.flatten().long() * torch.arange(1, value.numel() + 1)).sum().item()
        return [*noted(value.dtype), *noted(tuple(value.shape)), total]
    return [len(value), *value] if isinstance(value, tuple) else [int(value)]


class Entry:
    def __init__(self, seed):
        self.name, self.random = f"op{seed}", random.Random(seed)
        self.known = {"int": ["n", "m"], "list": ["ks", "pair"], "bool": ["flag"], "dtype": list(DTYPES)}
        self.optional, self.reported, self.declared = {"k": "int", "d": "dtype"}, {}, {}
        self.types, self.computed_types, self.patterns, self.lets, self.results = {}, {}, {}, {}, {}
        self.element_clauses, self.prepared = {}, None
        for index in range(self.random.randint(1, 4)):
            self.add_tensor(f"x{index}")
        for index in range(self.random.randint(1, 5)):
            self.add_let(f"v{index}")
        self.clauses = [
            f"{self.expression('bool', 2, True)} or {self.expression('bool', 1, True)}"
            for _ in range(self.random.randint(0, 2))
        ]
        for index in range(self.random.randint(1, 2)):
            self.add_result(f"y{index}")

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, share):
        return self.random.random() < share

    def new_name(self, kind, name=None, optional=False):
        name = name or f"{kind[0].upper()}{len(self.reported)}"
        self.reported[name] = kind
        if optional:
            self.optional[name] = kind
        else:
            self.known[kind].append(name)
        return name

    def expression(self, kind, depth, absent=False):
        """With `absent`, it may need an optional."""
        optionals = [name for name, its_kind in self.optional.items() if its_kind == kind]
        if depth == 0 or self.chance(0.1):
            constant = [str(self.random.randint(-1, 4))] if kind == "int" else []
            return self.pick(*self.known[kind], *constant, *(optionals if absent else ()))
        forms = {
            "int": "(I + I); (I - I); (I * I); (I // I); (I % I); -I; I + I * I; I - I - I; cdiv(I, I); "
            "min(I, I); max(I, I, I); max(L); min(L); len(L); prod(L); L[I]; pair[-1]; (I + 9223372036854775804)",
            "list": "(I, I); (I,); (L + I); (I * L); (L - L); (L // I); (L % I); cdiv(L, I); max(L, I); "
            "L[I:I]; L[I:]; L[:I]; broadcast(SHAPE, SHAPE); SHAPE",
            "bool": "(I < I); (I == I); (I != I); (I <= I < I); (L >= I); (L == L); (I in L); (I not in (I, I)); "
            "(B and B); (B or B); (not B); (B == B); is_pow2(I); (f > I); (f <= 0.5); (D == D); (D != D); "
            '(mode == "up"); (mode in ("up", "down")); (OPTIONAL is None); (OPTIONAL is not None)',
            "dtype": "D; promote(TENSOR, TENSOR); TENSOR.dtype",
        }[kind].split("; ")
        own = kind[0].upper()
        form = self.pick(
            *forms,
            f"({own} if B else {own})",
            *[f"({own} if GUARDED is None else GUARDED)"] * bool(optionals),
        )
        form = form.replace("GUARDED", self.pick(*optionals or "_"))
        tensors = [name for name, declared in self.declared.items() if declared in ("Tensor", "Tensor(a!)")]
        holes = {
            "SHAPE": lambda: f"{self.pick(*tensors)}.shape",
            "TENSOR": lambda: self.pick(*tensors),
            "OPTIONAL": lambda: self.pick(*self.optional),
            **{k[0].upper(): lambda k=k: self.expression(k, depth - 1, absent) for k in self.known},
        }
        return re.sub(rf"\b({'|'.join(holes)})\b", lambda hole: holes[hole[0]](), form)

    def dtype_for(self, always):
        if always and self.chance(0.5):
            name = f"T{len(self.types)}"
            self.types[name] = self.pick(
                "any", ["float32", "int64"], [self.pick(*self.known["dtype"]), "float64"]
            )
            return self.new_name("dtype", name)
        return self.pick("any", *self.known["dtype"])

    def plain_dims(self, written):
        sizes, runs = list(self.known["int"]), [n for n in self.known["list"] if n[0] in "Le"]
        forms = ["NEW", "NEW", "NEW", "S", "_", "2", "S + 1", "FACTOR", *["S|1"] * (not written)]
        dims = [self.pick(*forms).replace("S", self.pick(*sizes)) for _ in range(self.random.randint(0, 3))]
        dims = [
            self.new_name("int")
            if dim == "NEW"
            else f"{self.new_name('int')} * m"
            if dim == "FACTOR"
            else dim
            for dim in dims
        ]
        if self.chance(0.5):
            run = self.pick(None, "ellipsis", *runs)
            run = run if run in runs else self.new_name("list", run)
            dims.insert(self.random.randint(0, len(dims)), "..." if run == "ellipsis" else f"*{run}")
        return dims

    def add_tensor(self, name):
        kinds = ["plain", "plain", "axis", "alternatives"]
        kind = self.pick(
            *kinds, *["written", "optional", "list", "converted", "indices"] * bool(self.patterns)
        )
        used = {pattern["kind"] for pattern in self.patterns.values()}
        kind = "plain" if kind in used & {"axis", "written"} else kind
        always, size = kind not in ("optional", "list"), self.pick(*self.known["int"])
        pattern = {"kind": kind, "layout": self.pick("", "", "strided", "dense_last", "channels_last")}
        if kind == "converted":
            shape = self.pick(
                *(f"{n}.shape" for n, declared in self.declared.items() if declared == "Tensor")
            )
            self.lets[f"whole_{name}"] = f"broadcast({shape}, {name}.shape)"
            pattern["as"] = self.pick(*self.known["dtype"]), [f"*whole_{name}"]
        if kind == "indices":
            self.element_clauses[name] = self.pick(
                f"0 <= {name} < {size} + 3", f"{name} != k", f"{name} % 7 < 6"
            )
        pattern["dtype"] = {"indices": "int64", "converted": "any"}.get(kind) or self.dtype_for(always)
        if kind == "axis":
            outer, middle, inner = (self.new_name(k) for k in ("list", "int", "list"))
            pattern["forms"] = [[f"*{outer}", f"{middle} @ dim", f"*{inner}"]]
        elif kind == "alternatives":
            rows, heads = self.new_name("int"), self.new_name("int")
            pattern |= {
                "forms": [[rows, heads, "m"], [rows, f"{heads} * m"]],
                "layout": self.pick("", "dense_last"),
            }
        elif always:
            pattern["forms"] = [["*_"] if kind == "converted" else self.plain_dims(kind == "written")]
        else:
            pattern["forms"] = [[size, self.new_name("int", optional=True)]]
        self.declared[name] = {"written": "Tensor(a!)", "optional": "Tensor?", "list": "Tensor[]"}.get(
            kind, "Tensor"
        )
        self.patterns[name] = pattern

    def add_let(self, name):
        if self.chance(0.15):
            value = self.pick("pair", f"({self.expression('int', 1)}, {self.expression('int', 1)})")
            self.lets[f"{self.new_name('int', name + 'a')}, {self.new_name('int', name + 'b')}"] = value
            return
        kind = self.pick("int", "int", "list", "list", "bool", "dtype")
        value = self.expression(kind, self.random.randint(1, 3), absent=self.chance(0.2))
        optional = bool({*re.findall(r"\b\w+\b(?! is )", value)} & {*self.optional})
        if optional or kind != "dtype":
            self.lets[name] = value
            self.new_name(kind, name, optional)
        elif not self.lets and not value.isidentifier():
            self.computed_types[name] = value
            self.new_name(kind, name)

    def add_result(self, name):
        """Sizes are capped, and some are negative."""
        dims = [
            self.pick("min({}, 5)", "{} % 4").format(self.expression("int", 1))
            for _ in range(self.random.randint(0, 2))
        ]
        layout = self.pick("", "", "channels_last", "like(x0)")
        if self.chance(0.6):
            self.lets[f"sizes_{name}"] = f"({self.expression('list', 1)} % 4)"
            dims.insert(
                self.random.randint(0, len(dims)), self.pick(f"*sizes_{name}", f"*{self.known['list'][1]}")
            )
        elif len(dims) == 2:
            layout = f"strides((2, 2 * ({dims[0]}) + 2))" if self.chance(0.5) else layout
        if not self.prepared and not layout and self.chance(0.3):
            self.prepared = f"({self.pick(*self.known['int'])} % 3)"
            self.lets["wanted"] = self.prepared
            dims.append("Kept")
        self.results[name] = {"dtype": self.pick(*self.known["dtype"]), "forms": [dims], "layout": layout}

    def manifest(self):
        def text(pattern):
            forms = " | ".join(f"{pattern['dtype']}[{', '.join(form)}]" for form in pattern["forms"])
            target = f" as {pattern['as'][0]}[{pattern['as'][1][0]}]" if "as" in pattern else ""
            return f"{forms}{target} {pattern['layout']}".strip()

        tensors = ", ".join(f"{declared} {name}" for name, declared in self.declared.items())
        results = "".join(f", Tensor {name}" for name in self.results)
        entry = {
            "func": f"{self.name}({tensors}, int dim, {NUMBERS}) -> (Tensor report{results})",
            "types": self.types | self.computed_types,
            "tensors": {name: text(pattern) for name, pattern in (self.patterns | self.results).items()}
            | {"report": f"int64[{REPORT_SIZE}]"},
            "let": self.lets,
            "require": [*self.clauses, *self.element_clauses.values()],
            "dispatch": {"CPU": f"{self.name}_cpu"},
        }
        if self.prepared:
            entry["prepare"] = f"{self.name}_prepare"
            entry["require"] += self.pick([], ["Kept <= 2"], ["Kept == wanted"], ["Kept + 1 > wanted"])
        return json.dumps(entry)

    def source(self):
        notes = {"int": "note", "bool": "note", "list": "note_list", "dtype": "note_dtype"}
        lines = ["next = a->report.data;"]
        for name, kind in self.reported.items():
            lines += [f"if (a->has_{name})" * (name in self.optional) + f" {notes[kind]}(a->{name});"]
        for name, pattern in self.patterns.items():
            if pattern["kind"] == "list":
                lines += [f"for (int64_t i = 0; i < a->{name}.size; i++) note_tensor(a->{name}.data + i);"]
                continue
            lines += [f"if (fr_present(&a->{name})) note_tensor(&a->{name});"]
            broadcasts = "as" in pattern or any("|1" in dim for dim in pattern["forms"][0])
            if not pattern["layout"] and not broadcasts:
                lines += [f'if (!fr_is_contiguous(&a->{name})) return fr_fail(ctx, "wrong layout");']
            lines += [f"number(&a->{name});"] * (pattern["kind"] == "written")
        lines += [f"number(&a->{name});" for name in self.results]
        lines += [f"while (next < (int64_t *)a->report.data + {REPORT_SIZE}) note(0);", "return FR_OK;"]
        arguments = f"NS_{self.name}_args *a"
        prepare = f"fr_status {self.name}_prepare(fr_context *ctx, {arguments}) {{ a->Kept = a->wanted; return FR_OK; }}\n"
        body = "\n    ".join(lines)
        return (
            prepare * bool(self.prepared)
            + f"fr_status {self.name}_cpu(fr_context *ctx, const {arguments}) {{\n    {body}\n}}\n"
        )

    def draw(self):
        """Arguments that mostly fit the patterns."""
        small = lambda: self.pick(0, 1, 1, 2, 2, 3, 4)  # noqa: E731
        dtype = lambda: getattr(torch, self.pick(*DTYPES))  # noqa: E731
        numbers = {
            "dim": self.random.randint(-2, 1),
            "n": self.pick(small(), small(), small(), -2),
            "m": self.random.randint(1, 3),
            "k": self.pick(None, small()),
            "ks": [small() for _ in range(self.random.randint(0, 3))],
            "pair": [small(), small()],
            "flag": self.chance(0.5),
            "f": self.pick(0.5, 2.0, -1.5),
            "mode": self.pick("up", "down", "other"),
            "d": self.pick(None, dtype()),
        }
        names = {name: tuple(v) if isinstance(v, list) else v for name, v in numbers.items()}
        for name, kind in self.reported.items():
            names[name] = {"list": tuple(small() for _ in range(small() % 3)), "dtype": dtype()}.get(
                kind, small()
            )
        for name, choices in self.types.items():
            names[name] = dtype() if choices == "any" else evaluate(self.pick(*choices), names)

        def tensor(pattern):
            dims = self.pick(*pattern["forms"])
            dims = [
                "1" if dim == "*_" or ("|1" in dim and self.chance(0.5)) else "3" if dim == "_" else dim
                for dim in dims
            ]
            sizes = [max(size, 0) for size in sizes_of(dims, names)]
            if self.chance(0.06):
                sizes = self.pick(sizes[1:], [*sizes, 2], [size + 1 for size in sizes])
            kind = (
                dtype()
                if pattern["dtype"] == "any" or self.chance(0.03)
                else evaluate(pattern["dtype"], names)
            )
            order = self.random.sample(range(len(sizes)), len(sizes))
            order = self.pick(order, sorted(order), channels_last_order(len(sizes)))
            return torch.empty_permuted(sizes, order, dtype=kind).random_(0, 7)

        tensors = {}
        for name, pattern in self.patterns.items():
            tensors[name] = tensor(pattern)
            if pattern["kind"] == "list":
                tensors[name] = [tensor(pattern) for _ in range(small())]
            if pattern["kind"] == "optional" and self.chance(0.4):
                tensors[name] = None
        return tensors | numbers
