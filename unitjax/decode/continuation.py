"""Continuing any number of prompts: in batches that fit in memory, and in windows past the model's context."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from tqdm.auto import tqdm

from unitjax.backend import runtime
from unitjax.data.batching.collate import Arrays, Window, padded_batches, windows
from unitjax.data.batching.plan import round_up
from unitjax.data.records import FREE
from unitjax.decode import sampling
from unitjax.decode.beam import Found
from unitjax.decode.driver import Driver
from unitjax.decode.options import ContinuationOptions, StreamOptions
from unitjax.decode.stream import RingStream, Stream, StreamPrograms, SwappingStream

log = logging.getLogger(__name__)

_SLOT_UNIT = 256
_SHORT_ENDING = 64  # frames of a last window in which one beam may not branch into enough
_MOST_SHARING = 8  # samples in a row pay for each other's slots, which outweighs a shared prompt beyond this


class Beams(NamedTuple):
    frames: Int[np.ndarray, "beam channel time"]
    frame_scores: Float[np.ndarray, "beam channel time+1"]  # the end symbol comes last
    scores: np.ndarray


class _Beam(NamedTuple):
    frames: Int[np.ndarray, "channel time"]
    frame_scores: np.ndarray


@dataclasses.dataclass
class _Job:
    """One cache row's work. Its frames are filled in a window at a time."""

    frames: Int[np.ndarray, "hypothesis channel time"]
    windows: list[Window]
    frame_seeds: Int[np.ndarray, "hypothesis time"] | None = None  # in sampling
    frame_scores: np.ndarray | None = None  # in beam search

    @classmethod
    def for_search(cls, frames: np.ndarray, frame_scores: np.ndarray, spans: list[Window], beam: int) -> "_Job":
        return cls(np.repeat(frames[None], beam, 0), spans, frame_scores=np.repeat(frame_scores[None], beam, 0))


class _Batch(NamedTuple):
    jobs: list[int]
    arrays: Arrays
    prefill: int


class ContinuationDecoder:
    """Plans the batches of a model that reads `context` frames, with room for `max_tokens` frames in its caches."""

    def __init__(self, driver: Driver, context: int, max_tokens: int):
        self.driver, self._context, self._max_tokens = driver, context, max_tokens
        self._stream_programs = StreamPrograms(driver)

    def stream(self, context: int, options: StreamOptions, *, ring: bool) -> Stream:
        kind = RingStream if ring else SwappingStream
        return kind(self._stream_programs, context, options)

    def sample(self, prompts: Sequence[np.ndarray], options: ContinuationOptions) -> list[np.ndarray]:
        """For each prompt [channel, time], its samples [sample, channel, time + frames]."""
        count, drawn = options.samples or 1, Counter[bytes]()
        jobs: list[list[_Job]] = []
        for prompt in prompts:
            given = np.pad(prompt, ((0, 0), (0, options.frames)), constant_values=FREE)
            known, total = _known(given), given.shape[-1]
            # A prompt that is listed again goes on to new draws.
            draws = drawn[prompt.tobytes()] + np.arange(count)
            drawn[prompt.tobytes()] += count
            sharing = count if count <= _MOST_SHARING and total <= min(2 * known, self._context) else 1
            spans = windows(total, self._context, known)
            frame_seeds = sampling.FrameSeeds(draws)(given).reshape(count // sharing, sharing, total)
            jobs.append([_Job(np.repeat(given[None], sharing, 0), spans, rows) for rows in frame_seeds])

        rules = self.driver.rules_for(options)

        def draw(batch: _Batch) -> np.ndarray:
            rows, hypotheses, _ = batch.arrays["frame_seeds"].shape
            chunk = _chunk(rows // self.driver.mesh.size, hypotheses)
            return self.driver.sample(batch.arrays, rules, options, chunk=chunk, prefill=batch.prefill)

        every = [job for group in jobs for job in group]
        for index, (start, new, end), frames in self._run(every, draw, _chunk(1, 1), options):
            every[index].frames[..., new:end] = frames[..., new - start : end - start]
        return [np.concatenate([job.frames for job in group]) for group in jobs]

    def beam_search(self, prompts: Sequence[np.ndarray], options: ContinuationOptions) -> list[Beams]:
        """Past the context, each window goes on from the best beam of the one before, and a short last one from all."""
        beam, jobs, endings = options.beam or 1, [], {}
        for index, prompt in enumerate(prompts):
            given = np.pad(prompt, ((0, 0), (0, options.frames + 1)), constant_values=FREE)
            given[:, -1] = self.driver.rules.end
            spans = windows(given.shape[-1], self._context)
            if len(spans) > 1 and spans[-1].end - spans[-1].new < _SHORT_ENDING:
                endings[index] = spans.pop()
            jobs.append(_Job.for_search(given, np.zeros(given.shape, np.float32), spans, beam))
        found = self._search(jobs, options)

        last_jobs = [_Job.for_search(*one, [last], beam) for index, last in endings.items() for one in found[index]]
        ended = iter(self._search(last_jobs, options))
        for index in endings:
            candidates = [one for _ in found[index] for one in next(ended)]
            found[index] = sorted(candidates, key=lambda one: -one.frame_scores.sum(dtype=np.float64))[:beam]

        results = []
        for hypotheses in found:
            frames, scores = map(np.stack, zip(*hypotheses, strict=True))
            results.append(
                Beams(
                    frames[..., :-1], scores, options.normalized(scores.sum((1, 2), dtype=np.float64), frames.shape[-1])
                )
            )
        return results

    def _search(self, jobs: list[_Job], options: ContinuationOptions) -> list[list[_Beam]]:
        """The beams of each job after its last window, best first."""
        rules = self.driver.rules_for(options)

        def search(batch: _Batch) -> list[Found]:
            return self.driver.search(batch.arrays, rules, options.beam or 1, prefill=batch.prefill)

        found: list[list[_Beam]] = [[] for _ in jobs]
        for index, window, (frames, scores, exists, _) in self._run(jobs, search, 1, options):
            job, (start, new, end) = jobs[index], window
            assert job.frame_scores is not None
            kept = slice(None if window == job.windows[-1] else 1)
            job.frames[..., new:end] = frames[kept, :, new - start : end - start]
            job.frame_scores[..., new:end] = scores[kept, :, new - start : end - start]
            found[index] = [_Beam(job.frames[rank], job.frame_scores[rank]) for rank in np.flatnonzero(exists)]
        return found

    def _run(
        self, jobs: list[_Job], decode: Callable[[_Batch], Any], chunk: int, options: ContinuationOptions
    ) -> Iterator[tuple[int, Window, Any]]:
        """Yields each job's index, window and result. The caller stores a result before the next window is cut."""
        if any(window.start for job in jobs for window in job.windows):
            log.info("Past its context of %d frames, the model reads a sliding window.", self._context)
        parts = runtime.best_parts()
        budget, work = (options.max_tokens or self._max_tokens) // parts, sum(len(job.windows) for job in jobs)

        with tqdm(total=work, unit="window", delay=5, disable=None, leave=False) as progress:
            for turn in range(max((len(job.windows) for job in jobs), default=0)):
                batches = list(self._batches(jobs, turn, chunk, budget, parts))
                fit = all(batch.arrays["given"][:, 0].size <= budget for batch in batches)  # one row may not
                for batch, results in runtime.overlapped(decode, batches, parts if fit else 1):
                    for index, result in zip(batch.jobs, results, strict=False):
                        yield index, jobs[index].windows[turn], result
                    progress.update(len(batch.jobs))

    def _batches(self, jobs: list[_Job], turn: int, chunk: int, budget: int, parts: int) -> Iterator[_Batch]:
        groups = _alike(jobs, turn)
        most = round_up(-(-sum(map(len, groups.values())) // parts))
        for (_, prefill), rows in groups.items():
            indices = np.array(list(rows))
            slots = [self._slots(jobs[index], row, prefill, chunk) for index, row in rows.items()]
            for members, arrays in padded_batches(
                list(rows.values()), slots, budget, self.driver.mesh.size, _SLOT_UNIT, most
            ):
                yield _Batch(indices[members].tolist(), arrays, prefill)

    def _slots(self, job: _Job, row: Arrays, prefill: int, chunk: int) -> int:
        """A short first window gets the room of those that follow, which often saves compiling another program."""
        needed = row["known"] + len(job.frames) * (row["total"] - row["known"] + chunk)
        return max(needed, prefill, self._context + chunk if len(job.windows) > 1 else 0)


def _alike(jobs: Sequence[_Job], turn: int) -> dict[tuple[int, int], dict[int, Arrays]]:
    """The rows of this turn's windows, by their number of hypotheses and their prefill's width.

    A prompt is always prefilled at the width that it would get alone: another one rounds differently.
    """
    groups: dict[tuple[int, int], dict[int, Arrays]] = {}
    for index, job in enumerate(jobs):
        if turn < len(job.windows):
            row = _row(job, job.windows[turn])
            groups.setdefault((len(job.frames), round_up(int(row["known"]), _SLOT_UNIT)), {})[index] = row
    return groups


def _chunk(rows: int, hypotheses: int) -> int:
    """The frames that a pass of sampling scores.

    Samples that share a row round by where their slots fall, so their chunk must not depend on the batch.
    """
    return runtime.backend_type().guessed_frames(hypotheses if hypotheses > 1 else rows)


def _row(job: _Job, window: Window) -> Arrays:
    given = job.frames[0, :, window.start : window.end]
    row = {"given": given, "known": np.array(_known(given), np.int32), "total": np.array(given.shape[-1], np.int32)}
    return row if job.frame_seeds is None else row | {"frame_seeds": job.frame_seeds[:, window.start : window.end]}


def _known(given: np.ndarray) -> int:
    return int(np.append((given == FREE).any(0), True).argmax())
