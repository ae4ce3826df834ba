"""A model's `generate`. It hands over to the engine where the result is the same, through transformers'
`custom_generate`, and otherwise keeps transformers' loop."""

from __future__ import annotations

from typing import Any, NamedTuple

import transformers as hf
from torch import Tensor

from ferrule._run.engine import Engine
from ferrule.models import attention, parallel, private
from ferrule.models.caches.preallocated import KEYWORD, PreallocatedLayer, SlidingLayer
from ferrule.models.generation import obstacles, step
from ferrule.models.generation.decoder import Decoder
from ferrule.models.generation.drafts import draft_of
from ferrule.models.generation.loop import ONE_PAGE, Call, Loop
from ferrule.models.method import Method, replaces

_STEP_TOKENS = 1024  # with nobody else to keep waiting
_DRAFTS_STATES = 8
_CACHE_NAMES = KEYWORD, "past_key_values", "cache_params"


class _Runner(NamedTuple):
    """It is kept between calls for what its engine has learned of the machine."""

    engine: Engine
    decoder: Decoder
    draft: Decoder | None
    option: Any


class _State:
    def __init__(self) -> None:
        self.idle: list[_Runner] = []
        self.refusal: str | None = None  # the trial's, which is not made again
        self.latest: str | None = None


def _state_of(model: Any) -> _State:
    """It lies where the guard of a program does not look."""
    holder = vars(model).get("forward", model)
    return vars(holder).setdefault("generation", _State()) if isinstance(holder, Method) else _State()


def latest_generation(model: Any) -> str | None:
    """How the model's latest `generate` ran."""
    return _state_of(model).latest


def _new_runner(model: Any, states: int) -> _Runner:
    option, layout = draft_of(model), step.layout_of(model)
    if not (layout.is_its_cache or layout.states):
        raise step.Unpageable("its cache does not hold just what its attention reads")
    decoder, draft = Decoder(model, layout, ONE_PAGE, states=states), None
    if option:
        context = step.context_length(option.config.get_text_config(decoder=True)) or 0
        draft = Decoder(option, step.layout_of(option), ONE_PAGE, context=context, states=states)
    lockstep = model.ferrule_settings.tensor_parallel
    engine = Engine(
        decoder,
        draft,
        step_tokens=_STEP_TOKENS,
        step_requests=_STEP_TOKENS,
        no_drafts=option is False,
        lockstep=lockstep,
    )
    return _Runner(engine, decoder, draft, option)


def _take_runner(model: Any, state: _State, sequences: int) -> _Runner:
    states = 2 * sequences + _DRAFTS_STATES
    try:
        runner = state.idle.pop()
        has_room = not 0 < runner.decoder.native.states < states
        if has_room and runner.option is draft_of(model) and runner.decoder.is_as_traced():
            return runner
    except IndexError:
        pass
    return _new_runner(model, states)


def _obstacle_in(model: Any, loop: Loop, is_cache_given: bool) -> str | None:
    call, is_batch = loop.call, len(loop.made) > 1
    if loop.is_hybrid and (is_cache_given or call.config.return_dict_in_generate):
        return "the caller sees a cache with recurrent states"
    if loop.is_hybrid and (reason := obstacles.of_hybrid(model, call.config, loop.is_padded)):
        return reason
    held, layers = loop.layers[0].get_seq_length() if loop.layers else 0, loop.layers
    if is_batch and loop.chooses:
        return "a batch is sampled, scored, or has processors that the engine lacks"
    is_own = all(type(criterion).__module__.startswith("transformers.") for criterion in call.criteria)
    if is_batch and not (is_own and call.streamer is None):
        return "a batch has a streamer or criteria of the caller's own"
    if (is_batch or loop.is_padded) and (is_cache_given or call.config.return_dict_in_generate):
        return "the caller sees a cache of several or padded sequences"
    if any(
        type(layer) not in (PreallocatedLayer, SlidingLayer) or layer.dropped or layer.length != held
        for layer in layers
    ):
        return "the cache has dropped rows, or has layers of another kind"
    if held >= call.ids.shape[1] or call.ids.min() < 0 or call.ids.max() >= loop.vocabulary:
        return "the cache holds the whole prompt, or a token is not in the vocabulary"
    return None


def _decode(model: Any, call: Call, is_cache_given: bool, inputs: dict[str, Any]) -> Any:
    state = _state_of(model)
    reason = (
        obstacles.of_inputs(model, call.ids, call.processors, call.config, inputs)
        or obstacles.of_modules(model)
        or state.refusal
    )
    if not reason:
        try:
            runner = _take_runner(model, state, len(call.ids))
        except step.Unpageable as refusal:
            reason = state.refusal = str(refusal)
    if not reason:
        model.forward.before(model, (), {KEYWORD: call.cache})
        loop, before = Loop(call, runner.decoder.layout), runner.engine.counts
        try:
            if not (reason := _obstacle_in(model, loop, is_cache_given)):
                state.latest = "on the engine"
                result = loop.run(runner.engine, runner.decoder, runner.draft, model.dtype)
                steps, right, drafts = (
                    getattr(runner.engine.counts, n) - getattr(before, n)
                    for n in ("steps", "accepted", "drafted")
                )
                state.latest = f"on the engine, in {steps} steps; {right} of {drafts} drafts were right"
                return result
        finally:
            state.idle.append(runner)
    state.latest = f"in transformers' loop, since {reason}"
    return private.sample(model, call.ids, call.processors, call.criteria, call.config, call.streamer, inputs)


def _handing_over(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords to add to the call."""
    state, more = _state_of(model), dict[str, Any]()
    if not (reason := obstacles.of_call(model, args, kwargs) or state.refusal):
        given = args[1] if args[1:] else kwargs.get("generation_config")
        options = {name: value for name, value in kwargs.items() if hasattr(model.generation_config, name)}
        config = private.whole_generation_config(model, given, **options)
        reason = obstacles.of_config(config)
    if not reason and config.stop_strings is not None:
        # With `custom_generate`, transformers would not pass the tokenizer on.
        criteria = [*(kwargs.get("stopping_criteria") or ())]
        if kwargs.get("tokenizer") is None or any(isinstance(c, hf.StopStringCriteria) for c in criteria):
            reason = "its stop_strings come with no tokenizer, or twice"
        else:
            criteria.insert(0, hf.StopStringCriteria(kwargs["tokenizer"], config.stop_strings))
            more = {"stop_strings": None, "stopping_criteria": hf.StoppingCriteriaList(criteria)}
    if reason:
        state.latest = f"in transformers' loop, since {reason}"
        return {}

    def decode(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        call = Call(
            input_ids,
            logits_processor,
            stopping_criteria,
            generation_config,
            kwargs.get("streamer"),
            *map(model_kwargs.get, (KEYWORD, "attention_mask")),
        )
        return _decode(model, call, any(kwargs.get(name) is not None for name in _CACHE_NAMES), model_kwargs)

    return more | {"custom_generate": decode}


@replaces("generate")
def _generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    parallel.share_random_state(model)
    was_ours = attention.is_installed(model)
    try:
        return type(model).generate(model, *args, **kwargs | _handing_over(model, args, kwargs))
    finally:
        if was_ours and not attention.is_installed(model):  # Whisper turns to eager for word timestamps
            attention.choose(model)


def install(model: Any) -> None:
    if isinstance(model, hf.GenerationMixin):
        vars(model).setdefault("generate", Method(model, "generate"))
        if getattr(
            getattr(model, "config", None), "is_encoder_decoder", False
        ):  # which the engine never runs
            vars(model).setdefault(private.PROCESSORS_METHOD, Method(model, private.PROCESSORS_METHOD))
