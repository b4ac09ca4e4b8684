"""The real front on a loopback port, over ranks that recite a script, so that a test chooses what the model says."""

import asyncio
import itertools
import socket
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import anthropic
import httpx
import numpy as np
import openai

from htserve.checkpoint import open_checkpoint
from htserve.cli.flags import parse_flags
from htserve.cli.recipes import catalog_of
from htserve.engine import Engine
from htserve.messages import Arrivals, Cancel, Control, Done, Load, Logprobs, Output, Progress, Ready
from htserve.planning import Options, make_plan
from htserve.planning.companions import with_companions
from htserve.planning.plan import Parking
from htserve.planning.room import Room
from htserve.server.app import make_app
from htserve.server.connections import HttpServer
from htserve.server.library import Library
from htserve.server.models import OneModel
from htserve.server.service import Service
from htserve.server.settings import recommended_sampling
from htserve.text.chat import Chat
from htserve.text.tokenizer import load_tokenizer
from tests.builders import writer

N_VOCAB, CONTEXT, N_CACHED = 4000, 4096, 2
TEMPLATE = (
    "{% if reasoning_effort %}Effort: {{ reasoning_effort }}{% endif %}"
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


def write_model(path, **metadata):
    """A one-layer llama with random weights, and a template that thinks and calls tools."""
    keys = {"block_count": 1, "embedding_length": 64, "feed_forward_length": 64, "context_length": CONTEXT}
    keys |= {"attention.head_count": 2, "attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-5}
    file = writer.start(path, "llama", keys, N_VOCAB, template=TEMPLATE, metadata=metadata)
    rng = np.random.default_rng(0)
    writer.add_tensor(file, "token_embd.weight", rng.normal(size=(N_VOCAB, 64)) / 8)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(file, f"{name}.weight", np.ones(64))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(file, f"blk.0.{name}.weight", rng.normal(size=(64, 64)) / 8)
    writer.finish(file)
    return path


def call_text(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


class ScriptedRanks:
    """Says `script` in runs of 1, 2 and 3 tokens, as speculation does, and then ends as `ending` says.

    The script is a text, or a function from the prompt to one.
    """

    pids = (4321,)

    def __init__(self, tokenizer):
        self._tokenizer, self._tasks = tokenizer, {}
        self.reset()

    def reset(self):
        self.script, self.ending = "Hello there.", "stop"  # or "hang", or "error"
        self.control_error = None
        self.submits, self.cancels, self.controls = [], [], []

    @property
    def prompt(self):
        """What the model was last given to read."""
        return self._tokenizer.decode(self.submits[-1].prompt)

    async def watch(self, receive, has_work):
        self._receive = receive
        receive(Ready("cold"))
        await asyncio.Future()

    async def close(self):
        pass

    def send(self, message):
        match message:
            case Arrivals(submits):
                self.submits += submits
                self._tasks |= {submit.id: asyncio.create_task(self._recite(submit)) for submit in submits}
            case Cancel():
                self.cancels.append(message)
                self._tasks[message.id].cancel()
            case Control():
                self.controls.append(message.action)
                self._receive(Done(message.id, self.control_error))

    async def _recite(self, submit):
        script = self.script(self._tokenizer.decode(submit.prompt)) if callable(self.script) else self.script
        tokens = self._tokenizer.encode(script)
        if self.ending == "stop":
            tokens = tokens + submit.end_tokens[:1] if submit.end_tokens else itertools.cycle(tokens)
        tokens, sizes = list(itertools.islice(tokens, submit.max_tokens)), itertools.cycle([1, 2, 3])
        scores = [Logprobs(-token, []) for token in submit.prompt[1:]] if submit.scores else None
        if not submit.max_tokens:
            await self._say(Output(submit.id, [], finish="length", scores=scores))
        while tokens:
            size, n_top = next(sizes), submit.sampling.top_logprobs
            run, tokens, finish = tokens[:size], tokens[size:], None
            if not tokens and self.ending == "stop":
                finish = "stop" if run[-1] in submit.end_tokens else "length"
            odds = [Logprobs(-0.5, [(token, -0.5), (0, float("-inf"))][:n_top]) for token in run]
            await self._say(Output(submit.id, run, None if n_top is None else odds, N_CACHED, finish, scores=scores))
            scores = None
        if self.ending == "error":
            await self._say(Output(submit.id, [], error="The grammar is too complex."))

    async def _say(self, output):
        await asyncio.sleep(0)
        self._receive(Progress([output], Load(drafted=10, accepted=7)))


class Clients:
    def __init__(self, url, key):
        self.url = url
        self.http = httpx.Client(base_url=url, trust_env=False, timeout=60)
        both = {"api_key": key or "unused", "max_retries": 0, "_strict_response_validation": True}
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1", http_client=openai.DefaultHttpxClient(trust_env=False), **both
        )
        self.anthropic = anthropic.Anthropic(
            base_url=url, http_client=anthropic.DefaultHttpxClient(trust_env=False), **both
        )


class Front(Clients):
    def __init__(self, model, url, key):
        super().__init__(url, key)
        checkpoint = open_checkpoint(model)
        self.tokenizer = load_tokenizer(checkpoint)
        self.ranks = ScriptedRanks(self.tokenizer)
        self.engine = Engine(make_plan(with_companions(checkpoint, Options()), [], Options()))
        self.supervisor = self.engine.replicas[0].supervisor
        self.supervisor.ranks = self.ranks
        chat, defaults = Chat(checkpoint, self.tokenizer), recommended_sampling(checkpoint.metadata)
        self.service = Service("scripted", self.engine, self.tokenizer, chat, defaults)

    @property
    def prompt(self):
        return self.ranks.prompt


def listen(port=0):
    listener = socket.create_server(("127.0.0.1", port), backlog=512)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, f"http://127.0.0.1:{listener.getsockname()[1]}"


@contextmanager
def in_a_thread(models, listener, api_key=None, allowed_hosts=()):
    server = HttpServer(make_app(models, "127.0.0.1", api_key, allowed_hosts))

    async def serve():
        await models.start()
        await server.serve([listener])

    thread = threading.Thread(target=lambda: asyncio.run(serve()))
    thread.start()
    try:
        yield server
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def scripted_front(model, api_key=None, allowed_hosts=(), port=0):
    listener, url = listen(port)
    front = Front(model, url, api_key)
    with in_a_thread(OneModel(front.service), listener, api_key, allowed_hosts) as front.server:
        yield front


@contextmanager
def scripted_library(config):
    """Each model says its file's name. `ranks` has the latest of each that has been started."""
    listener, url = listen()
    clients, flags = Clients(url, None), parse_flags(["serve", "--config", str(config)])
    clients.ranks = {}

    def start_ranks(plan, hibernate_dir, hub, standby):
        file = Path(plan.files[0])
        ranks = clients.ranks[file.stem] = ScriptedRanks(load_tokenizer(open_checkpoint(file)))
        ranks.script = file.stem
        return ranks

    library = Library(catalog_of(flags), Room([], 1 << 40), flags.models_max, None, Parking())
    with patch("htserve.engine.supervisor.Ranks", start_ranks), in_a_thread(library, listener):
        yield clients
