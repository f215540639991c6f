"""Runs a causal network over sequences of any length in constant memory, a chunk at a time."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from unitjax.backend.sharding import EVERYWHERE, ROWS, local_mesh, place
from unitjax.models.layers.causal import StreamState

Chunk = Any  # a tree of arrays [channel, frame, ...]
Network = Callable[
    [Any, Chunk, Any], tuple[jax.Array, Any]
]  # parameters, rows of chunks and state, to output and state


@dataclasses.dataclass
class _Sequence:
    key: Any
    chunks: Iterator[Chunk]
    results: deque[tuple[np.ndarray, Any]] = dataclasses.field(default_factory=deque)  # that wait for their turn
    started: bool = False
    ended: bool = False


class ChunkedNetwork:
    """A causal network on this host's devices. Each row of a batch works through one sequence, then takes the next."""

    def __init__(self, network: Network, params: Any, batch: tuple[int, int]):
        def step(state: Any, chunks: Chunk, starts: jax.Array, params: Any) -> tuple[jax.Array, Any]:
            def restarted(own: StreamState) -> StreamState:
                return own._replace(frames=jnp.where(starts, 0, own.frames))

            return network(params, chunks, jax.tree.map(restarted, state, is_leaf=lambda x: isinstance(x, StreamState)))

        self._mesh = local_mesh()
        self.rows, self.frames = batch[0] * self._mesh.size, batch[1]
        self._params, self._first_step = place(params, self._mesh), jax.jit(lambda p, chunks: network(p, chunks, None))
        specs = (ROWS, ROWS, ROWS, EVERYWHERE)
        spread = jax.shard_map(step, mesh=self._mesh, in_specs=specs, out_specs=ROWS, check_vma=False)
        self._step = jax.jit(spread, donate_argnums=0)

    def run[K](
        self, sequences: Iterable[tuple[K, Iterable[Chunk]]], note: Callable[[Chunk], Any] = lambda chunk: None
    ) -> Iterator[tuple[K, np.ndarray, Any]]:
        """For each chunk in order, yields its sequence's key, its output, and what `note` makes of the chunk.

        All sequences have the same number of channels, and only their last chunk has fewer than `frames` frames.
        """
        unread, order = iter(sequences), deque[_Sequence]()

        def row_of_work() -> Iterator[tuple[_Sequence, Chunk]]:
            for key, chunks in unread:
                order.append(sequence := _Sequence(key, iter(chunks)))
                yield from ((sequence, chunk) for chunk in sequence.chunks)
                sequence.ended = True

        rows, state = [row_of_work() for _ in range(self.rows)], None
        work = [next(row, None) for row in rows]
        while busy := [(index, *own) for index, own in enumerate(work) if own]:
            chunks = [(own or busy[0][1:])[1] for own in work]
            starts = np.array([not (own and own[0].started) for own in work])
            outputs, state = self._advance(state, _stacked(chunks, self.frames), starts)
            work = [next(row, None) for row in rows]  # the audio is read while the devices compute
            outputs = np.asarray(outputs)
            for index, sequence, chunk in busy:
                sequence.started = True
                sequence.results.append((outputs[index, :, : _length(chunk)].copy(), note(chunk)))
            while order:
                while order[0].results:
                    yield order[0].key, *order[0].results.popleft()
                if not order[0].ended:
                    break
                order.popleft()

    def stream(self) -> Callable[[Chunk], np.ndarray]:
        """A function that takes the next frame of one live sequence, and gives its output."""
        state = None

        def push(frame: Chunk) -> np.ndarray:
            nonlocal state
            rows = self._mesh.size
            outputs, state = self._advance(state, _stacked([frame] * rows, 1), np.zeros(rows, bool))
            return np.asarray(outputs)[0]

        return push

    def _advance(self, state: Any, chunks: Chunk, starts: np.ndarray) -> tuple[Any, Any]:
        if state is None:
            shapes, sharding = self._first_step.eval_shape(self._params, chunks)[1], NamedSharding(self._mesh, ROWS)
            state = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype), sharding), shapes)
        return self._step(state, chunks, starts, self._params)


def _length(chunk: Chunk) -> int:
    return jax.tree.leaves(chunk)[0].shape[1]


def _stacked(chunks: list[Chunk], frames: int) -> Chunk:
    def rows(*arrays: np.ndarray) -> np.ndarray:
        stacked = np.zeros((len(arrays), len(arrays[0]), frames, *arrays[0].shape[2:]), arrays[0].dtype)
        for row, array in zip(stacked, arrays, strict=True):
            row[:, : array.shape[1]] = array
        return stacked

    return jax.tree.map(rows, *chunks)
