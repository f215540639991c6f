"""A model small enough to enumerate. It reads its whole past through the cache, so a wrong slot changes its output."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from unitjax.decode.rules import Rules
from unitjax.decode.state import Prediction, Prompts

UNITS, START, FREE, SLOTS = 3, 3, -1, 512


class Toy:
    def __init__(self, channels, durations=True, delayed=True, ngram=0, seed=0):
        random = np.random.default_rng(seed)
        self.channels, self.delayed, self.ngram = channels, delayed, ngram
        self.logits = jnp.float32(random.normal(size=(17, channels, UNITS + 1)))
        self.durations = jnp.float32(random.uniform(0.2, 3.4, size=(17, channels))) if durations else None
        allowed = np.tile(np.arange(UNITS + 1) < UNITS, (channels, 1))
        self.rules = Rules(allowed, start=START, delayed=delayed, no_repeat_ngram_size=ngram)
        self._tables = jax.device_get((jax.nn.log_softmax(self.logits), self.durations))

    def _code(self, tokens, positions):
        return (tokens * (np.arange(self.channels)[:, None] * 4 + 1)).sum(-2) * (positions + 1)

    def _predict(self, state):
        durations = None if self.durations is None else self.durations[state % 17].swapaxes(1, 2)
        return Prediction(jax.nn.log_softmax(self.logits)[state % 17].swapaxes(1, 2), durations)

    def prefill(self, tokens, slots):
        codes = self._code(tokens, jnp.arange(tokens.shape[-1]))
        return self._predict(codes.cumsum(-1)), jnp.pad(codes, ((0, 0), (0, slots - codes.shape[-1])))

    def step(self, tokens, positions, cache, write, visible):
        cache = cache.at[jnp.arange(len(cache))[:, None], write].set(self._code(tokens, positions))
        return self._predict((visible * cache[:, None]).sum(-1)), cache

    def choices(self, past, given):
        """For each channel, the units that may follow `past` [channel, time], with their log-probabilities."""
        inputs = np.pad(past, ((0, 0), (1, 0)), constant_values=START)
        states = self._code(inputs, np.arange(inputs.shape[1])).cumsum() % 17
        log_probs, durations = self._tables
        result = []
        for channel, frames in enumerate(past.tolist()):
            runs = [(unit, len(list(run))) for unit, run in itertools.groupby(frames)]
            units = [unit for unit in range(UNITS) if not self._repeats([unit for unit, _ in runs], unit)]
            if runs and durations is not None:
                unit, length = runs[-1]
                if length < max(round(durations[states[len(frames) - length + self.delayed], channel]), 1):
                    units = [unit]
            if given[channel] != FREE:
                units = [given[channel]]
            result.append({unit: log_probs[states[-1], channel, unit] for unit in units})
        return result

    def _repeats(self, runs, unit):
        if not self.ngram or runs[-1:] == [unit]:
            return False
        earlier = [runs[start : start + self.ngram] for start in range(len(runs) - self.ngram + 1)]
        return [*runs, unit][-self.ngram :] in earlier

    def extensions(self, past, given):
        """Every next frame: the longer past, its log-probability, and its chance of being sampled."""
        choices = self.choices(past, given)
        normaliser = np.prod([np.exp(list(choice.values())).sum() for choice in choices])
        for frame in itertools.product(*choices):
            score = sum(choice[unit] for choice, unit in zip(choices, frame, strict=True))
            yield np.column_stack([past, frame]), score, np.exp(score) / normaliser

    def every_path(self, given):
        paths = [(np.zeros((self.channels, 0), int), 0, 1)]
        for frame in given.T:
            paths = [
                (path, score + more, chance * step)
                for past, score, chance in paths
                for path, more, step in self.extensions(past, frame)
            ]
        return paths


def batch(*prompts, slots=SLOTS):
    given = np.array([np.pad(prompt, ((0, 0), (0, slots - prompt.shape[1]))) for prompt in prompts])
    known = [np.append((prompt == FREE).any(0), True).argmax() for prompt in prompts]
    return jax.tree.map(jnp.asarray, Prompts(given, np.array(known), np.array([prompt.shape[1] for prompt in prompts])))


def random_prompt(seed, channels, known, total, free=0.8):
    random = np.random.default_rng(seed)
    given = random.integers(UNITS, size=(channels, total))
    return np.where((np.arange(total) >= known) & (random.random(given.shape) < free), FREE, given)
