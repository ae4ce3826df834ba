"""One call of a function under the recorder, and the programs that are made of it."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ferrule._capture.arguments import Arguments, Count
from ferrule._capture.guard import Guard
from ferrule._capture.nodes import Abandon, Unfit, leaves, map_leaves
from ferrule._capture.observer import Observer
from ferrule._capture.record import ARGUMENTS, Record, Trace
from ferrule._capture.recorder import Recorder
from ferrule._capture.results import Results, pin_layouts
from ferrule._capture.template import Contents
from ferrule._capture.traced_int import make_plain, traced
from ferrule._capture.tracer import PLAIN


class Attempt:
    """Call `run`, `describe_result`, `check` and `record`, in that order."""

    result: Any
    contents: Contents  # of the result

    def __init__(
        self, guard: Guard, arguments: Arguments, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self.guard, self.arguments, self.given = guard, arguments, (args, kwargs)
        self.trace, self.undo = Recorder(arguments.parts), arguments.undoer()
        self._contents = arguments.contents()
        self.observer = Observer(guard, self.trace, self.can_restart)
        self.inputs = [
            self.trace.add_input(t, "input", ARGUMENTS, range(t.ndim * (type(t) is nn.Parameter)))
            for t in arguments.tensors
        ]
        self.counts = [self.trace.sizes.symbol(count, ARGUMENTS) for count in arguments.counts]

    def run(self, function: Callable[..., Any]) -> None:
        sizes, symbols = self.trace.sizes, iter(self.counts)
        args, kwargs = (
            map_leaves(lambda v: traced(sizes, next(symbols)) if type(v) is Count else v, self.given)
            if self.counts
            else self.given
        )
        try:
            with self.trace.recording():
                self.result = self.observer.call(function, args, kwargs)
            if self.observer.has_abandoned:  # and the code has swallowed that
                raise Abandon(self.trace.obstacle)
        finally:
            self.guard.close()

    def can_restart(self) -> bool:
        """Whether the call has had no effect so far. No change is undone, as it may be another thread's."""
        return self.observer.has_abandoned or (
            not self.trace.is_irreversible
            and torch.equal(self.trace.random_state, torch.get_rng_state())
            and self.arguments.contents() == self._contents
            and self.guard.facts.can_restore()
        )

    def describe_result(self) -> None:
        try:
            contents = self.contents = Contents(self.result, self.arguments, self.guard.numbers)
            self.guard.keep(contents.template.shared)
            self.tables = [table.copy() for table in self.arguments.tables]
            if contents.sizes:
                sizes = [*map(self.trace.sizes.example, contents.sizes)]
                self.result = contents.template.fill(contents.tensors, sizes, self.arguments)
        finally:
            make_plain(self.trace.sizes)

    def _clear_useless_caches(self) -> None:
        """No later call can find what a library has kept under a tensor that this call made."""

        def is_useless(key: Any) -> bool:
            rest = [x for x in leaves(key) if not (isinstance(x, PLAIN) or type(x) is object)]
            places = [self.trace.known_place(x) if isinstance(x, Tensor) else None for x in rest]
            return bool(places) and all(place and not place.memory.source for place in places)

        for cache in self.guard.caches:
            if any(
                is_useless(key) for table in gc.get_referents(cache) if type(table) is dict for key in table
            ):
                cache.cache_clear()

    def check(self) -> None:
        """Raises Unfit unless replaying the trace would do all that the call did."""
        before, after = self.arguments, Arguments(*self.given)
        guard, made = self.guard, [t for t in self.contents.tensors if id(t) not in before.places]
        self._clear_useless_caches()
        self.trace.finish(self.contents.tensors, guard.tensors.union(guard.cached))
        if not guard.holds():
            raise Unfit(f"it changes {guard.facts.difference()}")
        if guard.facts.watches({*self.contents.copied}):
            raise Unfit("it returns a container that it has stored")
        self.contents.copied.clear()
        if not guard.tensors.isdisjoint(before.places):
            raise Unfit("an argument is also one of its own tensors")
        if list(map(id, after.tensors)) != list(map(id, before.tensors)) or after.form != before.form:
            raise Unfit("it changes an argument")
        if before.attributes and (guard.is_reflective or not guard.names.isdisjoint(before.attributes)):
            raise Unfit("it may read an attribute of a tensor that it is given")
        names = (name for tensor in made if id(tensor) not in guard.tensors for name in vars(tensor))
        if not all(name.startswith("_dynamo") for name in names):  # those are only hints for torch.compile
            raise Unfit("it gives a tensor an attribute")

    def record(self, only_values: bool = False) -> Trace:
        """only_values: each result is a contiguous copy, whatever memory it had."""
        trace, contents = self.trace, self.contents
        results = Results(trace, contents.tensors, only_values)
        layouts = pin_layouts(trace, self.arguments.tensors)
        for node in trace.graph.nodes:
            trace.graph.dims(node)
        record = Record(
            sizes=trace.sizes,
            inputs=self.inputs,
            counts=self.counts,
            first_dims=trace.first_dims,
            operators=trace.operators,
            reads=trace.reads,
            commits=trace.commits,
            tables=self.tables,
            template=contents.template,
            bases=results.bases,
            results=results.nodes,
            result_sizes=[*map(trace.sizes.simplify, contents.sizes)],
            layouts=layouts,
            asked=[*trace.asked.values()],
            may_catch=trace.may_catch,
        )
        return Trace(record, trace.graph, trace.guessed, results.views, trace.allocated)

    def own_result(self) -> Any:
        """Ends the call with no program, so a cache now takes the length that the run gave it."""
        for access in self.trace.commits:
            part = self.arguments.parts[access.part]
            access.function(part, *map_leaves(self.trace.example, access.arguments))
        return self.result
