"""A trained grapheme-to-phoneme model, as `unitjax.load` returns it."""

import functools
import heapq
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from unitjax.analysis import scoring
from unitjax.backend import runtime
from unitjax.backend.sharding import AcrossRows
from unitjax.core.errors import UserError
from unitjax.core.files import PathLike, in_groups, json_line, peek
from unitjax.data.batching.collate import few_shapes, filled
from unitjax.data.batching.examples import NothingLeft
from unitjax.data.batching.plan import Batch
from unitjax.data.formats import lexicon
from unitjax.data.formats.json_lines import is_record, read_records
from unitjax.data.formats.lines import Lines
from unitjax.decode.ctc import NO_LABEL, prefix_search
from unitjax.models.losses import Inputs, Metrics, emissions
from unitjax.models.parameters import Params
from unitjax.tasks import keywords
from unitjax.tasks.g2p import Config
from unitjax.tasks.g2p.flags import PhonemeGeneration, PhonemeSearch
from unitjax.tasks.g2p.task import GraphemeToPhoneme
from unitjax.tasks.trained_model import TrainedModel, as_list
from unitjax.training.checkpoints import Checkpoint

log = logging.getLogger(__name__)


class Pronunciation(NamedTuple):
    phonemes: str
    score: float  # a log-probability: of the best path or, in a beam search, of all paths that were found


class PhonemeModel(TrainedModel):
    """Pronounces words or sentences."""

    task: GraphemeToPhoneme
    config: Config

    def __init__(self, tasks: Sequence[GraphemeToPhoneme], checkpoints: Sequence[Checkpoint]):
        super().__init__(tasks, checkpoints)
        self._decode_batch = AcrossRows(self._decode, self._mesh, static=("beam",))
        self._reported: set[str] = set()

    @keywords.with_defaults_of(PhonemeSearch)
    def generate(self, texts: Sequence[str], beam: int = 1, **options: Unpack[keywords.Batching]) -> list[str]:
        """Returns the phonemes of each text. A beam of 1 takes the best path."""
        return [best.phonemes for best, *_ in self.beam_search(texts, beam, **options)]

    @keywords.with_defaults_of(PhonemeSearch)
    def beam_search(
        self, texts: Sequence[str], beam: int = 5, **options: Unpack[keywords.Batching]
    ) -> list[list[Pronunciation]]:
        """Returns up to `beam` pronunciations of each text, best first."""
        return self._pronounce(
            [(f"Text {n}", text) for n, text in enumerate(as_list(texts), 1)], PhonemeSearch(beam=beam, **options)
        )

    @keywords.with_defaults_of(PhonemeSearch)
    def evaluate(
        self, data: PathLike | None = None, split: str = "valid", **options: Unpack[keywords.PhonemeEvaluate]
    ) -> Metrics:
        """WER and PER in percent, over every distinct spelling against its closest pronunciation."""
        settings = PhonemeSearch(**options)
        config = self._data(data, max_tokens=settings.max_tokens)
        if not data:
            config.check_held_out(split)
        references: dict[str, list[lexicon.Entry]] = {}
        for entry in config.entries(split):
            references.setdefault(config.spelling(entry.graphemes), []).append(entry)
        found = self._pronounce([(entries[0].place, text) for text, entries in references.items()], settings)

        def rate(parts: Callable[[str], Sequence[str]]) -> float:
            respelled = self.task.phonemes.respelled
            choices = ([parts(respelled(entry.phonemes)) for entry in entries] for entries in references.values())
            return scoring.error_rates((parts(best.phonemes) for best, *_ in found), choices)[0]

        if self.task.phonemes.kind == "symbols":
            rates = {"wer": rate(lambda text: [" ".join(text.split())]), "per": rate(str.split)}
        else:
            rates = {"wer": rate(str.split), "per": rate(lambda text: "".join(text.split()))}
        try:
            source = self.task.source(config, split, training=False)
        except NothingLeft as error:
            log.warning("%s There is no loss.", error)
            return {"loss": None, **rates, "words": len(references)}
        left_out = {"left_out_of_loss": source.examples.selection.dropped}  # type: ignore[attr-defined]
        return {
            "loss": self._evaluator(self._member_params, source)["loss"],
            **rates,
            "words": len(references),
            **left_out,
        }

    def output_lines(self, path: Path, options: PhonemeGeneration) -> Iterator[str]:
        """Pronounces each line or record of a file. What follows a tab, as in a lexicon, is ignored."""
        (first, lines), field = peek(path), self.config.data.grapheme_field
        manifest, spellings = is_record(first), enumerate((line.strip().partition("\t")[0] for line in lines), 1)
        plain = ((f"{path}, line {number}", {field: text}) for number, text in spellings if text)
        for _, group in in_groups(read_records(path, lines) if manifest else plain):
            texts = [(place, lexicon.text_field(record, field, place)) for place, record in group]
            for (_, record), found in zip(group, self._pronounce(texts, options), strict=True):
                for rank, (phonemes, score) in enumerate(found[: options.nbest or 1]):
                    ranked = {"rank": rank, "score": score} if options.nbest else {}
                    yield (
                        json_line({**record, "pred_text": phonemes, **ranked})
                        if manifest
                        else f"{record[field]}\t{phonemes}"
                    )

    def _pronounce(self, texts: Sequence[tuple[str, str]], options: PhonemeSearch) -> list[list[Pronunciation]]:
        graphemes, single_words = self.task.graphemes, self.task.assets["single_words"]
        if not all(isinstance(text, str) for _, text in texts):
            raise UserError("Each text must be a string.")
        if unknown := graphemes.unknown("".join("".join(text.split()) for _, text in texts)) - self._reported:
            log.warning("The model does not know the characters %.100s.", " ".join(sorted(unknown)))
            self._reported |= unknown
        pieces = [list(graphemes.pieces(text, place, single_words=single_words)) for place, text in texts]
        lines = Lines.of(piece for own in pieces for piece in own)
        budget = options.max_tokens or runtime.inference_frames()

        def decode(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
            rows = filled(batch)
            arrays = {"source": lines.take(rows, batch.width, fill=0), "source_lengths": lines.lengths(rows)}
            return self._decode_batch(arrays, self.params, beam=options.beam)

        batches = few_shapes(lines.sizes, budget, self._mesh.size, 8, budget, by_length=True)
        in_order = (
            [
                Pronunciation(self.task.phonemes.decode(path[path != NO_LABEL].tolist()), score)
                for path, score in zip(paths, scores.tolist(), strict=True)
                if score > -np.inf
            ]
            for paths, scores in runtime.by_row(decode, batches)
        )
        return [_joined([next(in_order) for _ in own], options.beam) for own in pieces]

    def _decode(self, batch: Inputs, params: Params, beam: int) -> tuple[Int[Array, "B K T"], Float[Array, "B K"]]:
        logits, frames = self.task.logits(params, batch, None)
        log_probs = jax.nn.log_softmax(logits)
        if beam > 1:
            return prefix_search(log_probs, frames, beam)
        best = logits.argmax(-1)
        score = jnp.where(jnp.arange(best.shape[1]) < frames[:, None], log_probs.max(-1), 0).sum(1)
        return jnp.where(emissions(best, frames, self.task.phonemes.blank), best, NO_LABEL)[:, None], score[:, None]


def _joined(pieces: list[list[Pronunciation]], count: int) -> list[Pronunciation]:
    """The best ways to take one pronunciation of each piece."""

    def join(starts: list[Pronunciation], ends: list[Pronunciation]) -> list[Pronunciation]:
        both = (Pronunciation(f"{a.phonemes} {b.phonemes}".strip(), a.score + b.score) for a in starts for b in ends)
        return heapq.nlargest(count, both, key=lambda each: each.score)

    return functools.reduce(join, pieces) if pieces else [Pronunciation("", 0.0)]
