"""Random ways to hold a setting, as the source of a Python module."""

import random
from typing import NamedTuple

PRELUDE = """
import argparse, collections, contextvars, copy, ctypes, dataclasses, enum, functools, io, itertools, operator
import array, os, queue, sys, threading, types, typing, weakref
import numpy, torch

class Plain:
    def __init__(self, it): self.it = it
    def get(self): return self.it
    def __call__(self): return self.it
    def __getitem__(self, key): return self.it
    shown = property(lambda self: self.it)

class Slotted:
    __slots__ = ("it",)
    def __init__(self, it): self.it = it

@dataclasses.dataclass
class Data:
    it: object

class Forwarding:
    def __init__(self, it): self.__dict__["_held"] = {"it": it}
    def __getattr__(self, name):
        if name not in self._held: raise AttributeError(name)
        return self._held[name]

class Dotted(dict):
    __getattr__ = dict.get

class Pair(typing.NamedTuple):
    it: object

def closure(it):
    def get(): return it
    return get

def new_module(name, it):
    module = sys.modules[f"{__name__}_{name}"] = types.ModuleType(f"{__name__}_{name}")
    module.it = it
    return module

def in_module(it):
    module = torch.nn.Module()
    module.it = it
    return module

def take(it): return it

def with_attribute(thing, it):
    thing.it = it
    return thing

def filled(thing, method, it):
    getattr(thing, method)(it)
    return thing

NAME = "it"
"""


class Holder(NamedTuple):
    """{h} is its name, {v} what it holds, and {e} the expression that reaches it."""

    make: str
    read: str
    write: str | None = "{h}.it = {v}"


HOLDERS = [
    Holder("{h} = [0, {v}]", "{e}[-1]", "{h}.append({v})"),
    Holder("{h} = [{v}]", "[item for item in {e}][0]", "{h}[0] = {v}"),
    Holder("{h} = ({v},)", "{e}[0]", None),
    Holder("{h} = Pair({v})", "{e}.it", None),
    Holder("{h} = dict(it={v})", "{e}['it']", "{h}['it'] = {v}"),
    Holder("{h} = dict(a={v})", "next(iter({e}.values()))", "{h}['b'] = {v}; {h}['a'] = {h}.pop('a')"),
    Holder(
        "{h} = collections.OrderedDict(a={v}, b=0)",
        "[*{e}.values()][0]",
        "{h}['b'] = {v}; {h}.move_to_end('a')",
    ),
    Holder(
        "{h} = collections.defaultdict(closure({v}))",
        "{e}.default_factory()",
        "{h}.default_factory = closure({v})",
    ),
    Holder("{h} = collections.deque([{v}])", "{e}[0]", "{h}.appendleft({v})"),
    Holder("{h} = collections.ChainMap({{}}, dict(it={v}))", "{e}['it']", "{h}['it'] = {v}"),
    Holder("{h} = collections.UserDict(it={v})", "{e}['it']", "{h}['it'] = {v}"),
    Holder("{h}_ = dict(it={v}); {h} = types.MappingProxyType({h}_)", "{e}['it']", "{h}_['it'] = {v}"),
    Holder("{h}_ = dict(it={v}); {h} = {h}_.values()", "[*{e}][0]", "{h}_['it'] = {v}"),
    Holder("{h}_ = dict(it={v}); {h} = {h}_.get", "{e}('it')", "{h}_['it'] = {v}"),
    Holder("{h} = Dotted(it={v})", "{e}.it", "{h}['it'] = {v}"),
    Holder("{h} = {{Plain({v})}}", "next(iter({e})).it", "{h}.clear(); {h}.add(Plain({v}))"),
    Holder("{h} = Plain({v})", "{e}.it"),
    Holder("{h} = Plain({v})", "{e}.it", "{h}.__dict__ = dict(it={v})"),
    Holder("{h} = Plain({v})", "{e}.get()"),
    Holder(
        "{h} = Plain({v})", "{e}.get()", "{h}.__class__ = type('Other', (Plain,), dict(get=lambda _: {v}))"
    ),
    Holder("{h} = Plain({v})", "{e}()"),
    Holder("{h} = Plain({v})", "{e}[0]"),
    Holder("{h} = Plain({v})", "{e}.shown"),
    Holder("{h} = Plain({v})", "getattr({e}, 'it')"),
    Holder("{h} = Plain({v})", "getattr({e}, NAME)"),
    Holder("{h} = Plain(0); {h}.a1 = {v}", "getattr({e}, 'a' + str(1))", "{h}.a1 = {v}"),
    Holder("{h} = Plain({v})", "[*vars({e}).values()][0]"),
    Holder("{h} = Plain({v})", "operator.attrgetter(NAME)({e})"),
    Holder("{h} = Plain({v})", "copy.copy({e}).it"),
    Holder("{h} = Plain({v}).get", "{e}()", "{h}.__self__.it = {v}"),
    Holder("{h} = Slotted({v})", "{e}.it"),
    Holder("{h} = Data({v})", "{e}.it"),
    Holder("{h} = Forwarding({v})", "{e}.it", "{h}._held['it'] = {v}"),
    Holder("{h} = types.SimpleNamespace(it={v})", "{e}.it"),
    Holder("{h} = argparse.Namespace(it={v})", "{e}.it"),
    Holder("{h} = in_module({v})", "{e}.it", "del {h}.it; {h}.it = {v}"),
    Holder("{h} = with_attribute(torch.zeros(1), {v})", "{e}.it"),
    Holder("{h} = type('Kind', (), dict(it=[{v}]))", "{e}.it[0]", "{h}.it = [{v}]"),
    Holder(
        "{h}_ = type('Base', (), dict(it=[{v}])); {h} = type('Kind', ({h}_,), {{}})()",
        "{e}.it[0]",
        "{h}_.it = [{v}]",
    ),
    Holder("{h} = type('Kind', (), dict(it=[{v}]))()", "{e}.it[0]", "{h}.it = [{v}]"),
    Holder("{h} = closure({v})", "{e}()", "{h}.__closure__[0].cell_contents = {v}"),
    Holder("{h} = lambda it={v}: it", "{e}()", "{h}.__defaults__ = ({v},)"),
    Holder("{h} = lambda *, it={v}: it", "{e}()", "{h}.__kwdefaults__['it'] = {v}"),
    Holder("{h} = lambda: {v}", "{e}()", "{h}.__code__ = (lambda: {v}).__code__"),
    Holder("{h} = with_attribute(lambda: 0, {v})", "{e}.it"),
    Holder("{h} = functools.partial(take, it={v})", "{e}()", "{h}.keywords['it'] = {v}"),
    Holder("{h}_ = {v}; {h} = lambda: {h}_", "{e}()", "globals()['{h}_'] = {v}"),
    Holder("{h}_ = {v}; {h} = lambda: globals()['{h}_']", "{e}()", "globals()['{h}_'] = {v}"),
    Holder("{h} = new_module('{h}', {v})", "{e}.it"),
    Holder("{h} = new_module('{h}', {v})", "getattr({e}, NAME)"),
    Holder("{h}_ = new_module('{h}', {v}); {h} = lambda: {h}_.it", "{e}()", "{h}_.it = {v}"),
    Holder(
        "{h}_ = new_module('{h}', {v})\ndef {h}():\n    import {m}_{h}\n    return {m}_{h}.it",
        "{e}()",
        "{h}_.it = {v}",
    ),
    Holder(
        "{h}_ = new_module('{h}', {v})\ndef {h}():\n    from {m}_{h} import it\n    return it",
        "{e}()",
        "new_module('{h}', {v})",
    ),
    Holder(
        "{h}_ = [{v}]; {h} = functools.cache(lambda: {h}_[0])", "{e}()", "{h}_[0] = {v}; {h}.cache_clear()"
    ),
    Holder("{h}_ = Plain({v}); {h} = weakref.ref({h}_)", "{e}().it", "{h}_.it = {v}"),
    Holder("{h}_ = Plain({v}); {h} = weakref.proxy({h}_)", "{e}.it", "{h}_.it = {v}"),
    Holder("{h} = contextvars.ContextVar('it', default={v})", "{e}.get()", "{h}.set({v})"),
    Holder("{h} = with_attribute(threading.local(), {v})", "{e}.it"),
    Holder("{h} = filled(queue.Queue(), 'put', {v})", "{e}.queue[0]", "{h}.get(); {h}.put({v})"),
    Holder("{h} = ctypes.py_object({v})", "{e}.value", "{h}.value = {v}"),
    Holder("{h} = numpy.array([None]); {h}[0] = Plain({v})", "{e}[0].it", "{h}[0] = Plain({v})"),
]
# These hold only a number.
LEAVES = [
    *[Holder("{h} = {v}", "{e}", None)] * 8,
    Holder("{h} = numpy.full(2, {v})", "float({e}[1])", "{h}.fill({v})"),
    Holder("{h} = torch.tensor({v})", "{e}", "{h}.fill_({v})"),
    Holder("{h} = torch.tensor({v})", "{e}.item()", "{h}.fill_({v})"),
    Holder("{h} = bytearray([{v}])", "{e}[0]", "{h}[0] = {v}"),
    Holder("{h} = array.array('i', [{v}])", "{e}[0]", "{h}[0] = {v}"),
    Holder("{h} = ctypes.c_int({v})", "{e}.value", "{h}.value = {v}"),
    Holder("{h} = io.StringIO(str({v}))", "int({e}.getvalue())", "{h}.write(str({v}))"),
    Holder(
        "{h} = '{m}_{h}'; os.environ[{h}] = str({v})", "int(os.getenv({e}))", "os.environ[{h}] = str({v})"
    ),
    Holder("{h} = enum.Enum('Gain', dict(IT={v}))", "{e}.IT.value", None),
]


def source(seed, name):
    """`Scaled` multiplies by the setting, which is 2 until `change` makes it 3."""
    draw = random.Random(seed)
    chain = [draw.choice(LEAVES), *draw.choices(HOLDERS, k=draw.randint(1, 3))]
    chain.append(Holder("{h} = in_module({v})", "{e}.it", "del {h}.it; {h}.it = {v}"))
    lines, read = [PRELUDE], "self.setting"
    for prefix, number in (("a", 2), ("b", 3)):
        for level, holder in enumerate(chain):
            lines.append(
                holder.make.format(
                    h=f"{prefix}{level}", v=f"{prefix}{level - 1}" if level else number, m=name
                )
            )
    for holder in reversed(chain):
        read = holder.read.format(e=read)
    level = draw.choice([level for level, holder in enumerate(chain) if holder.write])
    lines += [
        "class Scaled(torch.nn.Module):",
        f"    def forward(self, x): return x * {read}",
        "def scaled():",
        "    module = Scaled()",
        f"    module.setting = a{len(chain) - 1}",
        "    return module",
        "def change():",
        "    " + chain[level].write.format(h=f"a{level}", v=f"b{level - 1}" if level else 3),
    ]
    return "\n".join(lines)
