"""What the commands share: flags from a dataclass, logging, and errors without a traceback."""

import dataclasses
import gc
import logging
import os
import sys
import traceback
import types
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from unitjax.errors import UserError
from unitjax.options import Kernel, Precision, options

T = TypeVar("T")


@options
class ModelArguments:
    checkpoint: tuple[str, ...]
    """A run's folder, one checkpoint in it, or a fairseq .pt file. Several, with commas, make an ensemble."""
    precision: Precision = "auto"
    """The type of matrix products' operands; auto is bfloat16 where that is faster."""
    attention_kernel: Kernel = "auto"
    """auto is cudnn on a GPU, splash on a TPU, and otherwise blockwise."""

    def load(self, data: str | None) -> Any:
        from unitjax.tasks import load

        return load(self.checkpoint, data, precision=self.precision, attention_kernel=self.attention_kernel)


_registry = ConstructorRegistry()


@_registry.primitive_rule
def _one_word(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec | None:
    """Every option takes one word, with commas in a list. The dataclass then converts and checks it."""
    kinds = _alternatives(info.type)
    if dataclasses.is_dataclass(info.type) or (info.type is bool and tyro.conf.FlagConversionOff not in info.markers):
        return None
    origins: list[Any] = [typing.get_origin(kind) or kind for kind in kinds]
    if not isinstance(origins[0], type) and origins[0] is not typing.Literal:
        return None  # tyro also asks about an annotation's constraints
    listed = tuple in origins

    def read(words: list[str]) -> Any:
        # The break mode "none" is not None.
        if type(None) in kinds and (words[0] == "None" if typing.Literal in origins else words[0].lower() == "none"):
            return None
        if Path in kinds and "://" in words[0]:
            raise ValueError("this must be a local path")
        if not listed:
            return words[0]
        inner = words[0][1:-1] if words[0][:1] + words[0][-1:] in ("()", "[]") else words[0]
        return tuple(filter(None, map(str.strip, inner.split(","))))

    def show(value: Any) -> list[str]:
        return [",".join(map(str, value)) if isinstance(value, tuple) else str(value)]

    choices = typing.get_args(kinds[0]) if origins[0] is typing.Literal else ()
    metavar = f"{{{','.join(choices)}}}" if choices else "A,B" if listed else kinds[0].__name__.upper()
    return PrimitiveConstructorSpec(1, metavar, read, lambda value: True, show)


def _alternatives(annotation: Any) -> list[Any]:
    origin = typing.get_origin(annotation)
    if origin in (typing.Union, types.UnionType):
        return [kind for argument in typing.get_args(annotation) for kind in _alternatives(argument)]
    return _alternatives(typing.get_args(annotation)[0]) if origin is Annotated else [annotation]


def parse(arguments: type[T], command: str, words: Sequence[str] | None = None) -> T:
    return tyro.cli(arguments, prog=f"python -m unitjax.{command}", args=words, registry=_registry)


def run(main: Callable[[], int | None]) -> NoReturn:
    log = logging.getLogger("unitjax")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    # Orbax logs a failed save from each of its threads, and then raises it in ours.
    logging.getLogger("absl").addFilter(lambda record: not record.exc_info)
    # Looking for cycles among JAX's modules, while they load and again at exit, costs a command about a second.
    gc.set_threshold(200_000)
    try:
        status = main()
        gc.freeze()
        sys.exit(status)
    except KeyboardInterrupt:
        _fail("interrupted", 130)
    except UserError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except Exception as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            _fail("Out of memory. Lower max_tokens; in training, raise train.update_freq to match.")
        _fail(traceback.format_exc())


def _fail(message: str, status: int = 1) -> NoReturn:
    sys.stdout.flush()
    print(f"error: {message}", file=sys.stderr, flush=True)
    os._exit(status)  # a normal exit would wait minutes for other hosts, or for the threads of a failed save
