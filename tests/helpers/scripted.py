"""A server of made-up models whose right answers can be read off. Run it as a script.

The last ⟦text⟧ in a prompt is the answer, and then the model ends its turn. Within it, \\xNN is a byte. With ⟦odds⟧
each token is a, b, c or d, by ODDS. With ⟦flat⟧ the 100 first tokens are all but equal. ⟦noise⟧ has random
logits, ⟦slow⟧ says `a` for ever, slowly, and ⟦nan⟧ says two tokens and then has no finite logit. ⟦prompt⟧ repeats the prompt.
"""

import ctypes
import dataclasses
import functools
import gc
import math
import os
import re
import sys
import time
import zlib

import numpy
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from ferrule import cli
from ferrule._run import engine
from ferrule._run.native import HOST
from ferrule._run.text import Text
from ferrule._runtime import engine_abi
from ferrule._runtime.callbacks import Callback
from ferrule.serving import models, server
from ferrule.serving.generator import Generator

ODDS = {"a": 0.5, "b": 0.25, "c": 0.15, "d": 0.1}
SPECIALS = [
    *("<|end|>", "<|start|>", "<|eot|>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<|tool_call|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
]
WORDS = [" the", "ing", '{"', '":', "ab", " sea"]
CONTEXT, PAGE, PAGES = 4096, 16, 2048

_TURNS = (
    "{% for m in messages if m.role in roles %}<|start|>{{ m.role }}\n"
    "{% if m.tool_calls and calls %}TEXT{% for c in m.tool_calls %}CALL{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
_JSON = "{{ c.function | tojson }}"


def _template(call="", text="{{ m.content }}", roles="system user assistant tool", end=""):
    start = f"{{% set roles = {roles.split()} %}}{{% set calls = {bool(call)} %}}"
    return start + (_TOOLS if call else "") + _TURNS.replace("CALL", call).replace("TEXT", text) + end


TEMPLATES = {
    "hermes": _template(f"<tool_call>\n{_JSON}\n</tool_call>"),
    "llama": _template(
        '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}', text=""
    ),
    "mistral": _template("[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"),
    "odd": _template("CALL {{ c.function.name }} WITH {{ c.function.arguments.keys() | join }}".lower()),
    "plain": _template(roles="system user assistant"),
    "nosystem": _template(roles="user assistant"),
    "forgetful": _template(roles="system user"),
    "thinker": _template(
        f"<tool_call>{_JSON}</tool_call>",
        end="{% if add_generation_prompt and enable_thinking is not false %}<think>\n{% endif %}",
    ),
    # As Qwen3's, it leaves the thought for the model to open.
    "musing": _template(
        f"<tool_call>{_JSON}</tool_call>",
        end="{% if enable_thinking is false %}<think></think>{% endif %}",
    ),
    "effort": "Effort: {{ 'High' if reasoning_effort == 'high' else 'Max' }}" + _template(),
    "phi": _template(f"functools[{_JSON}]"),
    # As Mistral's, it takes only short ids, and shows the system message and the tools only in the user's turn.
    "picky": (
        "{% for m in messages %}{% if m.role == 'user' %}"
        "{% for t in tools or [] %}{{ t.function.name }}{{ t.function.parameters.properties | tojson }}{% endfor %}"
        "{{ messages[0].content if loop.last and messages[0].role == 'system' }}[INST]{{ m.content }}"
        "{% elif m.tool_calls %}{% for c in m.tool_calls %}{{ raise_exception('id') if c.id | length != 9 }}"
        f"[TOOL_CALLS]{_JSON}"
        "{% endfor %}{% elif m.role != 'system' and m.content %}[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"
    ),
    "escape": "{{ messages.__class__.__base__.__subclasses__() }}",
    "pieces": _template(),
    "sampler": _template(),
    "base": None,
}
CONFIGS = {"sampler": {"do_sample": True, "top_k": 2, "max_new_tokens": 1100}}


@functools.cache
def tokenizer_of(name):
    """That of `pieces` is like SentencePiece's, and the rest are byte-level."""
    if name == "pieces":
        names = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", *map(chr, range(33, 127)), "▁a", "▁{"]
        model = tokenizers.models.BPE(
            {name: n for n, name in enumerate(names)}, [("▁", "a"), ("▁", "{")], byte_fallback=True
        )
        tokenizer = tokenizers.Tokenizer(model)
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = (
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        )
        tokenizer.decoder = decoders.Sequence([*steps])
    else:
        names = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({name: n for n, name in enumerate(names)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_tokens(
            [word for word in WORDS if word.isalpha() or '"' in word] + ["<think>", "</think>"]
        )
    tokenizer.add_special_tokens(SPECIALS)
    return tokenizer


class Scripted(engine.Decoder):
    host = HOST

    def __init__(self, tokenizer):
        self.tokenizer, self.pages = tokenizer, numpy.zeros((PAGES, PAGE), numpy.int64)
        self.size = tokenizer.get_vocab_size() + 3  # as a padded embedding has
        self.callback = Callback(engine_abi.Batch, self.step)
        step = ctypes.cast(self.callback.native, ctypes.c_void_p)
        self.native = engine_abi.Decoder(step, None, self.size, CONTEXT, PAGE, PAGES)
        self.script = functools.lru_cache(256)(self.script)

    def tokens(self, text):
        pieces = re.split(r"\\x(\w\w)", text)
        pieces[::2] = (self.tokenizer.encode(piece).ids if piece else [] for piece in pieces[::2])
        # A byte-level tokenizer writes these bytes as themselves.
        pieces[1::2] = ([self.tokenizer.token_to_id(chr(int(byte, 16)))] for byte in pieces[1::2])
        return [token for piece in pieces for token in piece]

    def script(self, prompt):
        text = self.tokenizer.decode(
            numpy.frombuffer(prompt, numpy.int64).tolist(), skip_special_tokens=False
        )
        said = (re.findall("⟦(.*?)⟧", text, re.DOTALL) or ["odds"])[-1]
        return said, self.tokens(text.replace("<|", "<:") if said == "prompt" else said)

    def logits(self, tokens, length):
        (said, answer), count = self.script(tokens[:length].tobytes()), len(tokens) - length
        logits = numpy.full(self.size, -30, numpy.float32)
        if said == "noise":
            return numpy.random.default_rng(zlib.crc32(tokens.tobytes())).normal(0, 2, self.size)
        if said == "odds" or count < 0:
            logits[[*map(self.tokenizer.token_to_id, ODDS)]] = [*map(math.log, ODDS.values())]
        elif said == "flat":
            logits[:100] = -1e-3 * numpy.arange(100)
        elif said == "slow":
            time.sleep(0.002)
            logits[self.tokenizer.token_to_id("a")] = 0
        elif said == "nan" and count > 1:
            logits[:] = numpy.nan
        else:
            logits[answer[count] if count < len(answer) else self.tokenizer.token_to_id("<|end|>")] = 0
        return logits

    def step(self, batch):
        rows = {
            name: engine.array_at(getattr(batch, name), numpy.int64, *shape)
            for name, shape in batch.shapes().items()
        }
        tables, sequences, positions = rows["tables"], rows["sequences"], rows["positions"]
        self.pages[tables[sequences, positions // PAGE], positions % PAGE] = rows["tokens"]
        self.kept = numpy.zeros((batch.wanted_count, self.size), numpy.float32)
        for place, row in enumerate(rows["wanted"]):
            own, end = sequences[row], positions[row] + 1
            tokens = self.pages[tables[own, : -(-end // PAGE)]].ravel()[:end]
            self.kept[place] = self.logits(tokens, rows["prompt_lengths"][own])
        batch.logits = self.kept.ctypes.data


def load(worker, options):
    (name,) = options.models
    if gate := os.environ.get("GATE"):
        gc.freeze = lambda: time.sleep(0.3)  # a server that is healthy before this step meets its signal here
        while not os.path.exists(gate):
            time.sleep(0.01)
    tokenizer, template = tokenizer_of(name), TEMPLATES[name]
    text = Text(tokenizer.to_str().encode(), {"default": template} if template else {}, {})
    config = {"eos_token_id": tokenizer.token_to_id("<|end|>")} | CONFIGS.get(name, {})
    return [
        models.Served(name, {"generate": Generator(worker, engine.Engine(Scripted(tokenizer)), text, config)})
    ]


if __name__ == "__main__":
    given = cli._parser().parse_args(sys.argv[1:])
    server.serve(models.Options(*(getattr(given, f.name) for f in dataclasses.fields(models.Options))), load)
    assert "torch" not in sys.modules
