"""Continuous batching: requests join and leave a batch whose shapes never change.

A step feeds each running request its next token, and fills the rest of `max_tokens` with a chunk
of prompt. So there are two programs, compiled once: `paged_prefill` for steps with a prompt in
them, and `paged_decode` for the others.

One step is always in flight: the next is queued before this one's tokens are read back, so the GPU
never waits for the host. The next takes those tokens on the device.
"""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn as pa
from examples import llama, pages
from examples.layers import Weights


@dataclasses.dataclass(eq=False)
class Request:
    """A prompt, and its answer as far as it has come."""

    prompt: list[int]
    max_new_tokens: int
    forced: Sequence[int] = ()  # The answer starts with these, to score them. The rest is greedy.
    answer: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    done: bool = False


@dataclasses.dataclass(eq=False)
class _Running:
    request: Request
    keys: list[bytes]  # Of its prompt's full pages.
    pages: list[int]
    length: int  # Its tokens that are in the cache, or will be after this step.
    last_row: int = -1  # Its row in the last step that was queued.

    @property
    def position(self) -> int:
        """Which token of the answer follows those tokens. It is negative in mid-prompt."""
        return self.length - len(self.request.prompt)

    def next_tokens(self, room: int) -> list[int]:
        """After the prompt, -1 - r stands for the token that row r of the last step chose."""
        return self.request.prompt[self.length : self.length + room] or [-1 - self.last_row]


class _Step(NamedTuple):
    """A step that has been queued."""

    answering: dict[int, _Running]  # By row.
    tokens: jax.Array
    logprobs: jax.Array


class Engine:
    """Serves requests in order of arrival. One that finds no row or too few pages waits.

    A step has at most `max_requests` requests and `max_tokens` new tokens. `max_length` bounds a
    request, and so the width of the page table.

    Attributes:
      stats: Counts of steps, of tokens fed, shared and written, and of steps short of pages.
    """

    def __init__(
        self,
        config: llama.Config,
        weights: Weights,
        cache: pa.PagedKVCache,
        *,
        max_requests: int,
        max_tokens: int,
        max_length: int = 8192,
    ) -> None:
        self.config, self.weights, self.cache = config, weights, cache
        self.max_requests, self.max_tokens = max_requests, max_tokens
        self.num_pages, self.page_size = cache.num_pages, cache.page_size
        self.max_pages = min(-(-max_length // self.page_size), self.num_pages)  # Of one request.
        self.allocator = pages.Allocator(self.num_pages)
        self.stats: collections.Counter[str] = collections.Counter()
        self._waiting: collections.deque[tuple[Request, list[bytes]]] = collections.deque()
        self._running: list[_Running] = []
        self._in_flight = _Step({}, *jnp.zeros((2, max_requests), jnp.int32))
        for decoding in (False, True, False):  # The warm-up. An empty batch writes nothing.
            self._in_flight = self._queue([], decoding=decoding)

    @property
    def busy(self) -> bool:
        """Whether any request is running or waiting."""
        return bool(self._running or self._waiting or self._in_flight.answering)

    def submit(self, request: Request) -> None:
        """Queues a request, at any time between steps."""
        if not request.prompt or request.max_new_tokens < 1:
            raise ValueError("A request needs a prompt, and max_new_tokens of at least 1.")
        if not all(0 <= x < self.config.vocab_size for x in (*request.prompt, *request.forced)):
            raise ValueError(f"A request's tokens must be in [0, {self.config.vocab_size}).")
        if (needed := self._pages_needed(request)) > self.max_pages:
            raise ValueError(
                f"A request needs {needed} pages, and may have {self.max_pages}. Shorten it, or "
                "raise the number of pages and the maximum length."
            )
        self._waiting.append((request, pages.prefix_keys(request.prompt, self.page_size)))

    def step(self) -> None:
        """Queues a run of the model, and hands out the tokens of the run before."""
        earlier = self._in_flight
        if chunks := self._schedule():
            self._in_flight = self._queue(chunks, decoding=all(len(x) == 1 for x in chunks))
            self.stats.update(steps=1, fed=sum(map(len, chunks)))
        else:
            self._in_flight = earlier._replace(answering={})
        for running in self._in_flight.answering.values():
            if running.position + 1 == running.request.max_new_tokens:
                self._retire(running)
        self._hand_out(earlier)

    def _hand_out(self, step: _Step) -> None:
        tokens, logprobs = (x.tolist() for x in (step.tokens, step.logprobs))
        for row, running in step.answering.items():
            request = running.request
            if request.done:  # Its end of text was read only after this step had been queued.
                continue
            request.answer.append(tokens[row])
            request.logprobs.append(logprobs[row])
            self.stats["written"] += 1
            count = len(request.answer)
            is_end = tokens[row] in np.ravel(self.config.eos_token_id)
            if (is_end and count > len(request.forced)) or count == request.max_new_tokens:
                request.done = True
                self._retire(running)

    def _retire(self, running: _Running) -> None:
        """Frees a row and its pages. Steps run in order, so one in flight may still use them."""
        if running in self._running:
            self._running.remove(running)
            self.allocator.release(running.pages)

    def _schedule(self) -> list[list[int]]:
        """Returns each running request's tokens for this step.

        A request joins only while there is room, so only the last can be in mid-prompt. Hence
        a prompt never holds up an answer.
        """
        chunks: list[list[int]] = []
        room = self.max_tokens
        while room and (len(chunks) < len(self._running) or self._admit()):
            running = self._running[len(chunks)]
            chunks.append(running.next_tokens(room))
            room -= len(chunks[-1])
            start, running.length = running.length, running.length + len(chunks[-1])
            # Each layer appends before it attends, so even this step can share these pages.
            filled = slice(start // self.page_size, running.length // self.page_size)
            for key, page in zip(running.keys[filled], running.pages[filled], strict=False):
                self.allocator.offer(key, page)
        return chunks

    def _admit(self) -> bool:
        """Starts the next request if it can have all its pages now, so that none ever stalls."""
        if not self._waiting or len(self._running) == self.max_requests:
            return False
        request, keys = self._waiting[0]
        # The prompt's last token is always fed, for its logits.
        shared = self.allocator.find(keys[: (len(request.prompt) - 1) // self.page_size])
        if (taken := self.allocator.take(shared, self._pages_needed(request))) is None:
            self.stats["short of pages"] += 1
            return False
        self._running.append(
            _Running(*self._waiting.popleft(), taken, len(shared) * self.page_size)
        )
        self.stats["shared"] += self._running[-1].length
        return True

    def _pages_needed(self, request: Request) -> int:
        return -(-(len(request.prompt) + request.max_new_tokens - 1) // self.page_size)

    def _queue(self, chunks: list[list[int]], *, decoding: bool) -> _Step:
        """Pads the batch to its fixed shapes, and starts the model on it."""
        table = np.full((self.max_requests, self.max_pages), -1, np.int32)
        q_lens, kv_lens, forced = np.zeros((3, self.max_requests), np.int32)
        for row, (running, chunk) in enumerate(zip(self._running, chunks, strict=True)):
            request = running.request
            table[row, : len(running.pages)] = running.pages
            q_lens[row], kv_lens[row] = len(chunk), running.length
            forced[row] = next(iter(request.forced[max(running.position, 0) :]), -1)
            running.last_row = row
        tokens = np.zeros(self.max_requests if decoding else self.max_tokens, np.int32)
        tokens[: q_lens.sum()] = [token for chunk in chunks for token in chunk]
        batch = table, tokens, None if decoding else q_lens, kv_lens, forced
        state = self.cache, self._in_flight.tokens
        self.cache, *chosen = _advance(self.config, self.weights, *state, *batch)
        return _Step({x.last_row: x for x in self._running if x.position >= 0}, *chosen)


@functools.partial(jax.jit, static_argnames="config", donate_argnames="cache")
def _advance(
    config: llama.Config,
    weights: Weights,
    cache: pa.PagedKVCache,
    last_chosen: jax.Array,
    table: jax.Array,
    tokens: jax.Array,
    q_lens: jax.Array | None,
    kv_lens: jax.Array,
    forced: jax.Array,
) -> tuple[pa.PagedKVCache, jax.Array, jax.Array]:
    tokens = jnp.where(tokens < 0, last_chosen[-1 - tokens], tokens)
    # Uploads may land at any address. These copies do not, so no layer's launch is recorded anew.
    table = jnp.maximum(table, -1)
    kv_lens = jnp.maximum(kv_lens, 0)
    if q_lens is None:
        logits, cache = llama.step(config, weights, cache, table, tokens, kv_lens)
    else:
        offsets = jnp.cumulative_sum(q_lens, include_initial=True)
        logits, cache = llama.prefill(config, weights, cache, table, tokens, offsets, kv_lens)
    chosen = jnp.where(forced < 0, logits.argmax(axis=1), forced)
    return cache, chosen, jax.nn.log_softmax(logits)[jnp.arange(len(chosen)), chosen]
