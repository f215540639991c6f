"""Decoding any number of sources with an encoder-decoder: in batches, and again with more room if a row needs it."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from unitjax.backend.cpu import SLOT_BLOCK, SMALL_BLOCK
from unitjax.backend.runtime import backend_type, overlapped
from unitjax.core.errors import UserError
from unitjax.data.batching.collate import few_shapes, filled
from unitjax.data.batching.plan import Batch, round_up
from unitjax.data.batching.sequences import Sources
from unitjax.data.formats.dictionary import UNK
from unitjax.decode.beam import Found
from unitjax.decode.driver import Driver
from unitjax.decode.options import SearchOptions
from unitjax.decode.rules import Rules

log = logging.getLogger(__name__)


class Output(NamedTuple):
    tokens: np.ndarray  # with the end symbol
    token_scores: np.ndarray | None = None
    score: float | None = None


@dataclasses.dataclass(frozen=True)
class Limits:
    """What the model decides about decoding."""

    positions: int  # steps, the end symbol's included
    subsampling: int
    max_len_a: float
    slots: int  # that fit in memory


class SequenceDecoder:
    """Plans the batches of a model that decides where its outputs end."""

    def __init__(self, driver: Driver, limits: Limits):
        self.driver, self._rules, self._limits = driver, driver.rules, limits

    def __call__(
        self,
        sources: Sources,
        indices: np.ndarray,
        prefixes: Mapping[int, np.ndarray],
        options: SearchOptions,
        first_draw: int = 0,
    ) -> list[list[Output]]:
        """For each index, its hypotheses best first, or its samples. `prefixes` [channel, step] are by source."""
        jobs = np.repeat(indices, options.samples or 1)
        outputs: list[list[Output]] = [[] for _ in jobs]
        waiting, counts = np.arange(len(jobs)), Counter[str]()
        with tqdm(total=len(jobs), unit="sequence", delay=5, disable=None, leave=False) as progress:
            # Room for the longest output that is allowed would slow every step, and few rows ever need it.
            for roomy in (False, True):
                run = _Run(sources, prefixes, options, jobs[waiting], first_draw + waiting, roomy)
                for job, found in self._decode(run, counts):
                    outputs[waiting[job]] = found
                    progress.update()
                waiting = np.flatnonzero([not found for found in outputs])
        if len(waiting):
            raise UserError(f"{sources.place(jobs[waiting[0]])}: the options leave no possible output.")
        if counts["cut"] and not options.match_source_len:
            log.warning("%d output(s) reached the length limit. max_len_a and max_len_b raise it.", counts["cut"])
        each = options.samples or 1
        return [[one for found in outputs[at : at + each] for one in found] for at in range(0, len(jobs), each)]

    def _decode(self, run: "_Run", counts: Counter[str]) -> Iterator[tuple[int, list[Output]]]:
        options, limits = run.options, self._limits
        beam, (shortest, longest) = 1 if options.sampling else options.beam, self._length_limits(run)
        rows = max(backend_type().hypotheses_at_once // beam, 1)
        budget = options.max_tokens or limits.slots * limits.subsampling // (beam * (32 if run.roomy else 4))
        unit = 16 * limits.subsampling
        batches = few_shapes(run.sources.sizes[run.jobs], budget, self.driver.mesh.size, unit, rows, by_length=True)
        for batch, results in overlapped(
            lambda batch: self._decode_batch(run, batch, beam, shortest, longest), batches
        ):
            for job, outputs in zip(batch.indices, results, strict=True):
                if outputs:
                    counts["cut"] += len(outputs[0].tokens) > longest[job] * len(self._rules.allowed)
                    yield job, outputs

    def _decode_batch(
        self, run: "_Run", batch: Batch, beam: int, shortest: np.ndarray, longest: np.ndarray
    ) -> list[list[Output]]:
        """A row that ran out of room gives no outputs."""
        options, members, rules = run.options, filled(batch), self._rules_for(run.options)
        if run.roomy:
            steps = round_up(longest[batch.indices].max() + 1, 16)
            slots = steps * beam
        else:
            steps = 2 * batch.width // self._limits.subsampling
            slots = steps * max((beam + 1) // 2, min(beam, 2))  # beams share most of their past
        slots += -slots % (SLOT_BLOCK if slots > SLOT_BLOCK else SMALL_BLOCK)

        arrays = run.sources.read(np.where(members < 0, -1, run.jobs[members]), batch.width, 0)
        given = np.full((batch.rows, len(rules.allowed), steps), -1, np.int32)
        for row, job in enumerate(batch.indices):
            prefix = run.prefixes[run.jobs[job]][:, :steps]
            given[row, :, : prefix.shape[1]], given[row, :, longest[job] :] = prefix, rules.end
        total = np.where(members < 0, 0, np.minimum(longest[members] + 1, steps))
        arrays |= {"given": given, "known": 0 * total, "total": total, "shortest": shortest[members]}
        if not options.sampling:
            found = self.driver.search(arrays, rules, beam, slots=slots)[: len(batch.indices)]
            return [self._ranked(row, options) for row in found]
        arrays["frame_seeds"] = (run.draws[members, None, None] * 0x9E3779B1 + np.arange(steps)).astype(np.uint32)
        frames = self.driver.sample(arrays, rules, options, chunk=1, slots=slots)
        return [self._sampled(row[0]) for row in frames[: len(batch.indices)]]

    def _length_limits(self, run: "_Run") -> tuple[np.ndarray, np.ndarray]:
        """The fewest and the most steps before the end symbol."""
        options, sizes = run.options, run.sources.sizes[run.jobs].astype(np.int64)
        forced = np.array([run.prefixes[job].shape[1] for job in run.jobs], np.int64)
        ratio = self._limits.max_len_a if options.max_len_a is None else options.max_len_a
        longest = sizes - 1 if options.match_source_len else (ratio * sizes + options.max_len_b).astype(np.int64)
        longest = np.minimum(longest, self._limits.positions - 1)
        if (forced > longest).any():
            place = run.sources.place(run.jobs[(forced > longest).argmax()])
            raise UserError(f"{place}: the prefix is longer than the output may be.")
        return longest if options.match_source_len else np.minimum(options.min_len, longest), longest

    def _rules_for(self, options: SearchOptions) -> Rules:
        penalty = np.float32(options.unkpen) * (np.arange(self._rules.allowed.shape[1]) == UNK)
        return dataclasses.replace(self.driver.rules_for(options), penalty=penalty if options.unkpen else None)

    def _sampled(self, frames: np.ndarray) -> list[Output]:
        ends = np.flatnonzero(frames[0] == self._rules.end)
        return [Output(frames.T.ravel()[: ends[0] * len(frames) + 1])] if len(ends) else []

    def _ranked(self, found: Found, options: SearchOptions) -> list[Output]:
        outputs = []
        frames, frame_scores = np.asarray(found.frames), np.asarray(found.frame_scores)
        for index in np.flatnonzero(found.exists & found.complete):
            tokens = self._sampled(frames[index])[0].tokens
            scores = frame_scores[index].T.ravel()[: len(tokens)]
            outputs.append(Output(tokens, scores, options.normalized(float(scores.sum()), len(tokens))))
        return sorted(outputs, key=lambda output: -(output.score or 0))


class _Run(NamedTuple):
    """One attempt at some jobs, each an index into the sources."""

    sources: Sources
    prefixes: Mapping[int, np.ndarray]
    options: SearchOptions
    jobs: np.ndarray
    draws: np.ndarray
    roomy: bool
