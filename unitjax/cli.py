"""What the commands share: flags from a dataclass, logging, and errors without a traceback."""

import argparse
import contextlib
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

from unitjax.command_options import COMMANDS, TaskName
from unitjax.errors import UserError
from unitjax.options import Kernel, Natural, Precision, options, refuse_set

T = TypeVar("T")

_OUT_OF_MEMORY = (
    "Out of memory. Lower max_tokens (in training, raise train.update_freq to match), or choose a smaller model."
)


@options
class DirectionArguments:
    source_lang: str | None = None
    """The language that a translation model reads, if its .pt file does not record it."""
    target_lang: str | None = None
    """The language that it writes."""


@options
class ModelArguments:
    checkpoint: tuple[str, ...]
    """A run's folder (its best step), one checkpoint, or a fairseq .pt file. Several, with commas, are an ensemble."""
    precision: Precision = "auto"
    """The type of matrix products' operands; auto is bfloat16 where that is faster."""
    attention_kernel: Kernel = "auto"
    """auto is cudnn on a GPU, splash on a TPU, and otherwise blockwise."""

    def load_for(self, folder: str | Path | None, task: str | None = None) -> Any:
        """To run on a data folder, in which a .pt file may also find its dictionaries."""
        return self.load(folder if any(Path(x).expanduser().is_file() for x in self.checkpoint) else None, task)

    def load(self, data: str | Path | None, task: str | None = None) -> Any:
        from unitjax.tasks.registry import load_model

        model = load_model(self.checkpoint, data, _named_languages(), self.precision, self.attention_kernel)
        if task not in (None, model.config.task):
            raise UserError(f"{self.checkpoint[0]} is a {model.config.task} model, and this needs a {task} one.")
        return model


@options
class VocoderArguments:
    vocoder: Path | None = None
    """A checkpoint of fairseq's unit HiFi-GAN. The output is then a .wav file, or a folder of them."""
    vocoder_cfg: Path | None = None
    """Its config.json, if that is not beside it."""
    speakers: tuple[Natural, ...] | None = None
    """The vocoder's speaker for each channel; by default 0 and 4, as in fairseq."""
    dur_prediction: bool = False
    """Have the vocoder predict durations, for units whose repeats were removed."""

    def __post_init__(self) -> None:
        if self.vocoder is None:
            refuse_set(self, ("vocoder_cfg", "speakers", "dur_prediction"), "has no effect without a vocoder")

    def load(self) -> Any:
        from unitjax.audio.vocoder import load_vocoder

        return load_vocoder(
            str(self.vocoder), self.vocoder_cfg, speakers=self.speakers, dur_prediction=self.dur_prediction
        )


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
        if not listed:  # a shell leaves the ~ of --flag=~/x as it is
            return os.path.expanduser(words[0]) if Path in kinds else words[0]  # noqa: PTH111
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


def named_task() -> str:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--task", default="dialogue", choices=list(COMMANDS))
    return parser.parse_known_args()[0].task


def _named_languages() -> tuple[str | None, str | None]:
    """The `DirectionArguments`, which are needed before the task is known. `parse_for_task` checks them afterwards."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for side in ("source", "target"):
        parser.add_argument(f"--{side}-lang", f"--{side}_lang")
    named = parser.parse_known_args()[0]
    return named.source_lang, named.target_lang


def parse_common(arguments: type[T], command: str) -> T:
    """The flags that a command has for every task. The checkpoint decides what the others are."""
    if {"-h", "--help"} & set(sys.argv):
        parse_for_task(arguments, command, named_task())
    prog = f"python -m unitjax.{command}"
    return tyro.cli(arguments, prog=prog, registry=_registry, return_unknown_args=True)[0]


def parse_for_task(arguments: type, command: str, task: str) -> Any:
    """Parses all the flags, and returns the task's own."""
    own = getattr(COMMANDS[task], command)
    if own is None:
        raise UserError(f"The {task} task has nothing to {command}: train reads its files as they are.")
    named = Annotated[TaskName, tyro.conf.arg(help="The task. A checkpoint knows its own.")]
    fields: list[Any] = [
        ("common", tyro.conf.OmitArgPrefixes[arguments]),  # type: ignore[misc, valid-type]
        (task, tyro.conf.OmitArgPrefixes[own]),  # type: ignore[misc, valid-type]
        ("task", named, dataclasses.field(default=task)),
    ]
    if task == "translation" and command != "preprocess":  # which has the languages among its own options
        fields.insert(1, ("direction", tyro.conf.OmitArgPrefixes[DirectionArguments]))
    parsed: Any = parse(dataclasses.make_dataclass("All", fields, namespace={"__doc__": arguments.__doc__}), command)
    if parsed.task != task:
        raise UserError(f"The checkpoint is of the task {task}, not {parsed.task}.")
    return getattr(parsed, task)


def run(main: Callable[[], int | None]) -> NoReturn:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    log = logging.getLogger("unitjax")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    _hide_echoes()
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
        _fail(_OUT_OF_MEMORY if _is_out_of_memory(error) else traceback.format_exc())


def _is_out_of_memory(error: Exception) -> bool:
    """NumPy, XLA on an accelerator and XLA on a CPU each say it in their own way."""
    signs = ("resource_exhausted", "out of memory", "bad_alloc")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)


def _hide_echoes() -> None:
    """Orbax raises a failed save or read in our thread. Its threads, and the reads that it abandons, report it too."""

    def report(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = report
    logging.getLogger("asyncio").disabled = True
    logging.getLogger("absl").addFilter(lambda x: not (x.exc_info or str(x.msg).startswith("Failed to get metadata")))


def _fail(message: str, status: int = 1) -> NoReturn:
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    print(f"error: {message}", file=sys.stderr, flush=True)
    os._exit(status)  # a normal exit would wait minutes for other hosts, or for the threads of a failed save
