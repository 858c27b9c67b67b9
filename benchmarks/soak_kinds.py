"""The kinds of load in `soak.py`. Each runs until its turn ends, which hangs up its clients."""

import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from itertools import count
from typing import NamedTuple

import httpx

CHAT, TEXT, EMBED = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
WORDS = "the a small brown bird sings every morning in hedge river stone light rain and of".split()  # noqa: SIM905
PATIENCE = 600  # seconds, for the server to start or to answer
BODY_BYTES = 4 * 2**20 - 200  # the limit, less room for the other fields
CROWD = 1100


def connect(url: str) -> httpx.AsyncClient:
    # There is no TLS here, and loading certificates for each client takes seconds.
    return httpx.AsyncClient(base_url=url, timeout=PATIENCE, trust_env=False, verify=False)


class Load:
    """The clients of one turn, and what became of their requests."""

    def __init__(self, url: str, clients: int, seed: str) -> None:
        self.url, self.clients = url, clients
        self.address = "127.0.0.1", httpx.URL(url).port
        self.rng = random.Random(seed)
        self.outcomes: Counter = Counter()
        self.bystander_wait = 0.0  # the longest that a small request took beside the load

    def words(self, number: int) -> str:
        return " ".join(self.rng.choices(WORDS, k=number))

    async def post(self, path: str, body: dict) -> None:
        """Count the reply's status, and discard its body. A bare socket keeps a crowd cheap."""
        data = json.dumps(body, separators=(",", ":")).encode()
        head = (
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        )
        outcome = "hung_up"
        try:
            reader, writer = await asyncio.open_connection(*self.address)
            with closing(writer):
                writer.write(head.encode() + data)
                status = (await reader.readexactly(12))[-3:].decode()
                while status == "200" and await reader.read(1 << 20):
                    pass
            outcome = "answered" if status == "200" else f"status_{status}"
        except (OSError, asyncio.IncompleteReadError) as error:
            outcome = type(error).__name__
        finally:
            self.outcomes[outcome] += 1

    async def abandon(self, path: str, body: dict) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self.post(path, body), 0.5)

    async def bystander(self, path: str, body: dict) -> None:
        started = time.monotonic()
        try:
            await self.post(path, body)
        finally:
            self.bystander_wait = max(self.bystander_wait, time.monotonic() - started)


class Kind(NamedTuple):
    run: Callable
    expected: tuple[str, ...]  # the outcomes that are right, beside hanging up
    may_stall: bool  # it overloads the server, so the stream and /health have to share
    finishes: bool  # its turn lasts until its last reply, however long that takes


KINDS: dict[str, Kind] = {}


def kind(*refusals: int, may_stall: bool = False, finishes: bool = False) -> Callable:
    def register(run: Callable) -> Callable:
        expected = ("answered", *(f"status_{status}" for status in refusals))
        KINDS[run.__name__] = Kind(run, expected, may_stall, finishes)
        return run

    return register


@kind()
async def quiet(load: Load) -> None:
    """No load, for the stream's own speed."""
    await asyncio.Event().wait()


@kind(429, may_stall=True)
async def chats(load: Load) -> None:
    """Mixed requests from many clients, a third of which hang up at random."""
    await asyncio.gather(*(_chat_client(load, i % 3 == 2) for i in range(load.clients)))


async def _chat_client(load: Load, hangs_up: bool) -> None:
    rng, typical_wait = load.rng, 5.0
    async with connect(load.url) as http:
        while True:
            path, body = _random_request(load)
            # A timer catches requests that wait or prefill, and a count those that decode.
            seconds = rng.uniform(0, 2 * typical_wait) if hangs_up else None
            most_chunks = rng.randint(1, body["max_tokens"]) if hangs_up else None
            started = time.monotonic()
            try:
                async with asyncio.timeout(seconds):
                    outcome = await _checked_answer(http, path, body, most_chunks)
                typical_wait = time.monotonic() - started
            except TimeoutError:
                outcome, typical_wait = "hung_up", typical_wait * 1.2
            except httpx.HTTPError as error:
                outcome = type(error).__name__
            load.outcomes[outcome] += 1
            if outcome not in ("answered", "hung_up"):
                await asyncio.sleep(1)


def _random_request(load: Load) -> tuple[str, dict]:
    rng = load.rng
    text = f"Notebook {rng.randrange(4)}. " * rng.choice((0, 16)) + load.words(rng.randint(8, 199))
    body = {"max_tokens": rng.randrange(1, 48), "ignore_eos": True, "n": rng.choice((1, 1, 1, 2))}
    if rng.random() < 0.5:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    if rng.random() < 0.5:
        return TEXT, body | {"prompt": text}
    messages = [{"role": "user", "content": text}]
    return CHAT, body | {"messages": messages, "logprobs": rng.random() < 0.2}


async def _checked_answer(
    http: httpx.AsyncClient, path: str, body: dict, most_chunks: int | None
) -> str:
    async with http.stream("POST", path, json=body) as reply:
        if reply.status_code != 200:
            return f"status_{reply.status_code}"
        last, chunks = {}, 0
        async for line in reply.aiter_lines():
            if line and line != "data: [DONE]":
                last, chunks = json.loads(line.removeprefix("data: ")), chunks + 1
                if chunks == most_chunks and body.get("stream") and "error" not in last:
                    return "hung_up"
    if "error" in last:
        return "error_in_stream"
    tokens = last.get("usage", {}).get("completion_tokens")
    return "answered" if tokens == body["n"] * body["max_tokens"] else "wrong_length"


@kind(may_stall=True)
async def long_chats(load: Load) -> None:
    """Eight chats of 400 tokens at a time, which overfill a small KV cache."""
    while True:
        turns = [[{"role": "user", "content": load.words(360)}] for _ in range(8)]
        await asyncio.gather(*(load.post(CHAT, {"messages": t, "max_tokens": 8}) for t in turns))


@kind(429, may_stall=True)
async def crowd(load: Load) -> None:
    """More ordinary completions at once than the server has descriptors."""
    await asyncio.gather(*(load.post(TEXT, {"prompt": load.words(8)}) for _ in range(CROWD)))


@kind(may_stall=True)
async def idle_connections(load: Load) -> None:
    """More connections than the server has descriptors. Half stay silent, and half ask once."""
    with ExitStack() as stack:
        for number in range(CROWD):
            _, writer = await asyncio.open_connection(*load.address)
            stack.callback(writer.close)
            if number % 2:
                writer.write(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        while True:
            await load.bystander(EMBED, {"input": "Hello"})
            await asyncio.sleep(0.5)


@kind(400)
async def slow_grammars(load: Load) -> None:
    """Six regexes that are slow to compile are abandoned, and then another model is asked."""
    while True:
        letters = load.rng.sample("abcdefghijklmnopqrstuvwxyz", 6)
        regexes = ["((" + letter + "{1000}){1000}){1000}" for letter in letters]
        await asyncio.gather(*(load.abandon(TEXT, {"prompt": "a", "regex": r}) for r in regexes))
        await load.bystander(EMBED, {"input": "Hello"})
        await asyncio.sleep(2)


@kind(400)
async def many_grammars(load: Load) -> None:
    """Large regexes that all differ, which would fill a cache that counts only its entries."""
    for size in count(100_000):
        await load.post(TEXT, {"prompt": "a", "max_tokens": 1, "regex": f"a{{{size}}}"})
        await asyncio.sleep(0.05)


@kind(400)
async def huge_grammar(load: Load) -> None:
    """A regex whose compilation would exhaust memory."""
    while True:
        await load.post(TEXT, {"prompt": "a", "max_tokens": 1, "regex": "a{0,1}" * 43_000})
        await asyncio.sleep(1)


@kind(400, 500)
async def ambiguous_grammar(load: Load) -> None:
    """Sixteen answers under a grammar with very many parses, which may prove too complex."""
    grammar = "start: s\ns: s s | s s s | /[a-z ]/"
    while True:
        body = {"prompt": load.words(4), "grammar": grammar, "n": 16, "max_tokens": 64}
        await load.post(TEXT, body | {"min_tokens": 64})
        await asyncio.sleep(0.2)


def many_choices_body(tag: int = 0) -> dict:
    return {"prompt": ["Pick"] * 500, "choices": [f"option {tag} {i}" for i in range(10_000)]}


@kind(429)
async def many_choices(load: Load) -> None:
    """500 prompts with 10,000 choices are abandoned."""
    while True:
        await load.abandon(TEXT, many_choices_body(load.rng.randrange(1000)))
        await load.bystander(TEXT, {"prompt": "a", "max_tokens": 1})
        await asyncio.sleep(1)


def large_tokenize(size: int = BODY_BYTES) -> tuple[str, dict]:
    return "/tokenize", {"prompt": "a1" * (size // 2)}  # a token for each byte


@kind()
async def abandoned_tokenize(load: Load) -> None:
    """Bodies of 4 MB are abandoned, and then one of 70 KB is sent."""
    while True:
        await load.abandon(*large_tokenize())
        await load.bystander(*large_tokenize(70_000))


@kind(finishes=True)
async def tokens(load: Load) -> None:
    """`/tokenize` and `/detokenize` at the limit of a body."""
    path, body = large_tokenize()
    await load.post("/detokenize", {"tokens": [7] * (BODY_BYTES // 2)})
    await load.post(path, body | {"return_token_strs": True})


@kind(400, finishes=True)
async def large_bodies(load: Load) -> None:
    """Bodies at the limit, made of as many values as fit."""
    keys = dict.fromkeys(map("{:x}".format, range(BODY_BYTES // 10)), 0)
    cases = [
        (TEXT, {"prompt": "a", "max_tokens": 1, "user": [[]] * 499_000}),
        (TEXT, {"prompt": [7] * (BODY_BYTES // 2)}),
        (TEXT, {"prompt": "a", "logit_bias": keys}),
        (TEXT, {"prompt": "a", "seed": keys}),
        (CHAT, {"messages": [{}] * (BODY_BYTES // 3)}),
        ("/v1/responses", {"input": "a", "metadata": keys}),
        (EMBED, {"input": [0.5] * (BODY_BYTES // 4)}),
        ("/rerank", {"query": "a", "documents": ["a"] * (BODY_BYTES // 4)}),
    ]
    for path, body in cases:
        await load.post(path, body)


@kind(finishes=True)
async def prompt_logprobs(load: Load) -> None:
    """Replies that list a million prompt tokens and rivals: 385 x 21 for each of 123 answers."""
    echo = {"echo": True, "logprobs": 20}
    for form in ({"prompt_logprobs": 20}, echo, echo | {"stream": True}):
        prompt = [load.rng.randrange(10, 300) for _ in range(385)]
        await load.post(TEXT, {"prompt": prompt, "n": 123, "max_tokens": 0} | form)


@kind(finishes=True)
async def pooling_reply(load: Load) -> None:
    """Replies of 8.4 million numbers, from a model whose vectors have 384."""
    body = {"model": "embedder", "task": "token_embed", "input": [[7] * 128] * 170}
    for encoding in ("float", "base64"):
        await load.post("/pooling", body | {"encoding_format": encoding})


@kind()
async def bulk_embedding(load: Load) -> None:
    """One client embeds as fast as it can. Compare the stream's speed with `quiet`."""
    while True:
        await load.post(EMBED, {"input": [load.words(100) for _ in range(128)]})
