"""Runs a model before it is rounded, to learn what each weight is multiplied by."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.resources
import statistics
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ferrule._torch.builtin import ops
from ferrule.models import private
from ferrule.models.weights.deferred import Deferred, place_of, values_of
from ferrule.models.weights.heap import Trimmer
from ferrule.models.weights.packed import Packable
from ferrule.models.weights.rounding import SAMPLE_ROWS, each_matrix

_PASSAGE, _ARBITRARY_TOKENS, _PARTS, _WINDOWS = 512, 128, 4, 512
# The damping is how much an error counts in directions that calibration did not show.
_DAMPING, _LARGEST_TYPICAL = 3, 1000
_SKETCH_ROWS, _LEAST_SKETCH_ROWS, _SKETCH_SIZE = 128, 32, 3 << 17
_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


@dataclasses.dataclass
class Inputs:
    """What a weight was multiplied by."""

    squares: (
        Tensor  # [matrices, inputs]: their sums over the rows, each of which was first given a length of 1
    )
    first_user: Packable  # of the same rows, as the query's weight is for the key's
    rows: Tensor | None = None  # an even sample of the finite ones; not kept for experts
    draws: Tensor | None = None  # a random number for each of those: the rows with the least are kept

    sketch: Tensor | None = None  # sums of the rows with random signs, which keep their main directions
    lengths: list[float] = dataclasses.field(default_factory=list)  # the rows', squared

    def add_to_sketch(self, rows: Tensor, generator: torch.Generator) -> None:
        """Every layer's is held at once, so it has 16 bits, and fewer rows if they are long."""
        count = min(max(_SKETCH_SIZE // rows.shape[1], _LEAST_SKETCH_ROWS), _SKETCH_ROWS)
        if self.sketch is None:
            self.sketch = torch.zeros(count, rows.shape[1], dtype=torch.bfloat16)
        for part in rows.split(_LEAST_SKETCH_ROWS):
            lengths = ops.matmul(part.float().square(), torch.ones(part.shape[1], 1, dtype=torch.float32))[
                :, 0
            ]
            part, first = part[lengths.isfinite()].bfloat16(), len(self.lengths)
            self.lengths += lengths[lengths.isfinite()].tolist()
            part *= torch.randint(2, (len(part), 1), generator=generator, dtype=part.dtype) * 2 - 1
            self.sketch[(first + torch.arange(len(part))) % count] += part

    def typical(self, scales: Tensor | None) -> Tensor | None:
        """For `quantize_with_feedback`. Long rows keep their weight, as a first token's must."""
        if self.sketch is None or not self.lengths:
            return None
        scales = torch.ones(()) if scales is None else scales
        variance = (
            _DAMPING * statistics.median(self.lengths) * (self.squares[0].double() * scales.square()).mean()
        )
        typical = self.sketch.float().div_(variance.sqrt()).nan_to_num_(0, 0, 0)
        largest = torch.stack([(row * scales).abs().max() for row in typical])
        return typical.div_((largest[:, None] / _LARGEST_TYPICAL).clamp(min=1))

    def sample(self, rows: Tensor, generator: torch.Generator) -> None:
        rows = rows[rows.isfinite().all(1)]
        draws = torch.rand(len(rows), generator=generator, dtype=torch.float32)
        if self.rows is not None and self.draws is not None:
            rows, draws = torch.cat([self.rows, rows]), torch.cat([self.draws, draws])
        if len(rows):
            self.draws, kept = draws.topk(min(SAMPLE_ROWS, len(rows)), largest=False)
            self.rows = rows[kept]


class _Observer(TorchFunctionMode):
    """It also makes the products, which PyTorch is slow at in 16 bits, and leaves out those of `heads`."""

    def __init__(self, weights: Sequence[Packable], heads: Collection[Packable], sketches: bool) -> None:
        super().__init__()
        self.sketches = sketches
        self.seen: dict[Packable, Inputs] = {}
        self.heads, self.generator, self.trimmer = heads, torch.Generator().manual_seed(0), Trimmer()
        self.signs = torch.Generator().manual_seed(0)
        self.latest: tuple[Tensor, Packable] | None = None
        self.places = {
            place_of(matrix): (weight, index, len(stack))
            for weight in weights
            if not weight.kernel
            for stack in [each_matrix(weight.matrices())]
            for index, matrix in enumerate(stack)
        }
        self.kernels = {id(weight.parameter()): weight for weight in weights if weight.kernel}

    def _note(
        self, weight: Packable, first_user: Packable, rows: Tensor, index: int = 0, count: int = 1
    ) -> None:
        if weight not in self.seen:
            self.seen[weight] = Inputs(torch.zeros(count, rows.shape[1], dtype=torch.float32), first_user)
        self.seen[weight].squares[index] += _summed_squares(rows)
        if len(weight.shape) == 2:
            self.seen[weight].sample(rows, self.generator)
            if (self.sketches or weight.kernel) and self.seen[weight].first_user is weight:
                self.seen[weight].add_to_sketch(rows, self.signs)

    def _note_windows(self, weight: Packable, x: Tensor) -> None:
        """Some of them, wrapped around the edges."""
        layer: Any = weight.module
        x = x if x.ndim == len(weight.kernel) + 2 else x[None]
        places = [torch.randint(len(x), (_WINDOWS, *[1] * len(weight.kernel)), generator=self.generator)]
        for axis, taps in enumerate(weight.kernel):
            size = x.shape[2 + axis]
            first = torch.randint(size, places[0].shape, generator=self.generator)
            steps = torch.arange(taps).view(-1, *[1] * (len(weight.kernel) - 1 - axis)) * layer.dilation[axis]
            places.append((first + steps) % size)
        self._note(weight, weight, x.movedim(1, -1)[tuple(places)].flatten(1))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func in (torch.conv1d, torch.conv2d)
            and args[1:]
            and id(args[1]) in self.kernels
            and args[0].numel()
        ):
            self._note_windows(self.kernels[id(args[1])], args[0])
        operands = None if kwargs else _operands(func, args)
        place = operands and self.places.get(place_of(operands[1]))
        if not (operands and place and operands[0].numel()):
            return func(*args, **(kwargs or {}))
        (x, matrix, bias), (weight, index, count) = operands, place
        rows, shape = x.reshape(-1, x.shape[-1]), (*x.shape[:-1], len(matrix))
        if not (self.latest and self.latest[0] is x and count == 1):
            self.latest = x, weight
        self._note(weight, self.latest[1], rows, index, count)
        if weight in self.heads:
            return x.new_zeros(()).expand(shape)
        self.trimmer.has_read(matrix.numel())
        # In parts, so that no whole matrix is widened.
        parts = [ops.matmul(rows, part.to(x.dtype).T) for part in values_of(matrix).chunk(_PARTS)]
        product = torch.cat(parts, 1).view(shape)
        return product if bias is None else product.add_(bias)


def _summed_squares(rows: Tensor) -> Tensor:
    squares = rows.float().square()
    squares.div_(ops.matmul(squares, torch.ones_like(squares[0])[:, None])).nan_to_num_(0, 0, 0)
    return ops.matmul(torch.ones_like(squares[:, 0])[None], squares)[0]


def _operands(func: Any, args: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """Of a product with a matrix: the rows, the matrix as [outputs, inputs], and the bias."""
    x: Any
    matrix: Any
    if func is nn.functional.linear:
        x, matrix, bias = (*args, None)[:3]
    elif func is torch.addmm:
        bias, x, matrix = args
    elif func in _PRODUCTS:
        x, matrix, bias = *args, None
    else:
        return None
    if type(matrix) not in (Tensor, nn.Parameter, Deferred) or matrix.ndim != 2 or matrix.dtype != x.dtype:
        return None
    return x, matrix if func is nn.functional.linear else matrix.T, bias


@contextlib.contextmanager
def inferring(model: nn.Module, weights: Sequence[Packable] = ()) -> Iterator[None]:
    """Experts run one at a time, so that each shows its own inputs."""
    modes = [(module, module.training) for module in model.modules()]
    configs: list[Any] = [weight.module.config for weight in weights if len(weight.shape) == 3]
    earlier = [private.experts_of(config) for config in configs]
    try:
        for module, _ in modes:
            module.training = False
        for config in configs:
            private.set_experts(config, "eager")
        with torch.no_grad(), torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        for module, training in modes:
            module.training = training
        for config, name in zip(configs, earlier, strict=True):
            private.set_experts(config, name)


def _tokens_of(text: str, model: Any, tokenizer: Any) -> Tensor:
    if tokenizer is None:
        if not model.name_or_path:
            raise ValueError("it was not loaded from a checkpoint")
        tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"], dtype=torch.long)
    # With no files, some tokenizers load and know no word.
    known = set(tokens.tolist()) - set(tokenizer.all_special_ids)
    unknown = tokens.tolist().count(tokenizer.unk_token_id)
    if len(known) < min(len(set(text.split())), 2) or 2 * unknown > len(tokens):
        raise ValueError("its tokenizer has no vocabulary for the text")
    return tokens


def _read(model: Any, tokens: Tensor) -> None:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    # Some models number their positions from 2.
    for part in tokens[None].split(min(_PASSAGE, positions - 2) if positions > 2 else _PASSAGE, 1):
        model(input_ids=part, **({"decoder_input_ids": part} if model.config.is_encoder_decoder else {}))


def vocabulary_size(model: Any) -> int:
    """A rank of a shared model has only some of the rows."""
    table = model.get_input_embeddings()
    return int(getattr(table, "num_embeddings", None) or len(table.weight))


def _read_own_text(model: Any, tokenizer: Any, needs_text: bool) -> None:
    """Arbitrary tokens find the outlying channels, which is all that 8 bits need."""
    size = vocabulary_size(model)
    tokens = torch.randint(size, (_ARBITRARY_TOKENS,))
    if needs_text and (tokenizer is not None or model.name_or_path):
        text = importlib.resources.files(__package__).joinpath("calibration.txt").read_text("utf-8")
        try:
            tokens = _tokens_of(text, model, tokenizer)
        except (OSError, ValueError, TypeError, ImportError) as error:
            _warn(f"{type(model).__name__} is calibrated on arbitrary tokens, for want of a tokenizer", error)
    _read(model, tokens[tokens < size])


def _warn(problem: str, error: Exception) -> None:
    cause = str(error).partition("\n")[0]
    warnings.warn(f"accelerate: {problem} ({cause}); pass calibration= for better quality", stacklevel=2)


def _run_batch(model: nn.Module, readers: Sequence[Any], tokenizer: Any, batch: Any) -> None:
    if isinstance(batch, str):
        if not readers:
            raise ValueError(f"{type(model).__name__} takes no text")
        for reader in readers:
            _read(reader, _tokens_of(batch, reader, tokenizer))
    elif isinstance(batch, Mapping):
        model(**batch)
    else:
        model(*(batch if isinstance(batch, tuple | list) else [batch]))


@dataclasses.dataclass
class Calibration:
    batches: Any  # the user's; None for our own
    tokenizer: Any  # None for the checkpoint's
    needs_text: bool

    def observe(
        self, model: nn.Module, parts: Sequence[Any], weights: Sequence[Packable], heads: Collection[Packable]
    ) -> dict[Packable, Inputs]:
        """`parts` are the transformers models in it. Nothing in the model is changed."""
        observer = _Observer(weights, heads if list(parts) == [model] else (), self.needs_text)
        readers = [part for part in parts if part.main_input_name == "input_ids"]
        with inferring(model, weights), observer:
            if self.batches is None:
                self._run_own(readers)
            else:
                self._run_given(model, readers)
        if self.batches is not None and weights and not observer.seen:
            raise ValueError(
                "accelerate: calibration must have a batch that reaches a linear layer, got none"
            )
        return observer.seen

    def _run_own(self, readers: Sequence[Any]) -> None:
        for reader in readers:
            try:
                _read_own_text(reader, self.tokenizer, self.needs_text)
            except Exception as error:  # such as a model that needs an image too
                if self.needs_text:
                    _warn(
                        f"{type(reader).__name__} is not calibrated, since it does not run on text alone",
                        error,
                    )

    def _run_given(self, model: nn.Module, readers: Sequence[Any]) -> None:
        is_one = isinstance(self.batches, str | Mapping | Tensor)
        for index, batch in enumerate([self.batches] if is_one else self.batches):
            try:
                _run_batch(model, readers, self.tokenizer, batch)
            except Exception as error:
                raise ValueError(
                    f"accelerate: calibration must be batches that the model takes, but batch {index} raised "
                    f"{type(error).__name__}: {error}"
                ) from error
