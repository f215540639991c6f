"""python -m unitjax.talk"""

import asyncio
import contextlib
import dataclasses
import gc
import json
from pathlib import Path
from typing import TYPE_CHECKING

from tyro.conf import OmitArgPrefixes

from unitjax import cli
from unitjax.core.errors import UserError, optional
from unitjax.core.options import Natural, changed_values, options, refuse_set
from unitjax.serve.options import MIMI, LiveTemperature, ServerOptions

if TYPE_CHECKING:
    from unitjax.serve.session import Talker


@options
class Arguments(cli.ModelArguments):
    """Serves a page on which you talk to a dialogue model of Mimi's units. With --input, it answers recordings."""

    vocoder: str | None = None
    """A voice's run. Without one, the model only listens and predicts turns."""
    speaker: Natural | None = None
    """Which of the voice's stored speakers the model is; by default the second."""
    speaker_audio: Path | None = None
    """A mono recording of a speaker for the model to sound like."""
    encoder: str = MIMI
    """The Mimi of the model's units and of the voice: a Hugging Face name or a folder."""
    temperature: LiveTemperature = 1.0
    """Divides the logits. The page can change it."""
    input: Path | None = None
    """A recording, a folder of them, or a folder of Full-Duplex-Bench. The first channel is the user."""
    output: Path | None = None
    """A .wav file or a folder for the answers. For Full-Duplex-Bench, they go beside the inputs by default."""
    seed: Natural = 0
    """Seed for answering recordings. Each live session draws its own."""
    server: OmitArgPrefixes[ServerOptions] = dataclasses.field(default_factory=ServerOptions)

    def talker(self) -> "Talker":
        from unitjax.serve.session import Talker

        model = self.load(None, "dialogue")
        return Talker(model, self.vocoder, encoder=self.encoder, speaker=self.speaker, speaker_audio=self.speaker_audio)


def main() -> None:
    arguments = cli.parse(Arguments, "talk")
    if arguments.input:
        _answer(arguments, arguments.input)
    else:
        _serve(arguments)


def _answer(arguments: Arguments, source: Path) -> None:
    from unitjax.serve.offline import Plan, answer_recordings

    if unused := changed_values(arguments.server):
        raise UserError(f"{min(unused)} has no effect with an input, which is answered without a server.")
    if not arguments.vocoder:
        raise UserError("Answering recordings needs --vocoder. For predictions alone, run generate --predict-turns.")
    plan = Plan.of(source, arguments.output)
    print(json.dumps(answer_recordings(arguments.talker(), plan, arguments.temperature, arguments.seed), indent=2))


def _serve(arguments: Arguments) -> None:
    refuse_set(arguments, ("output", "seed"), "has no effect without an input")
    optional("websockets", "talk")
    from unitjax.serve.server import Server, listen

    with listen(arguments.server) as listener:
        name = ", ".join(Path(each).name for each in arguments.checkpoint)
        server = Server(arguments.talker(), listener, name, arguments.server.sessions, arguments.temperature)
        # What is alive now stays, so that no later collection has to stop the audio to look through it.
        gc.collect()
        gc.freeze()
        gc.set_threshold(2000)
        print(f"Open {server.url} and allow the microphone. Ctrl-C stops the server.", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(server.run())


if __name__ == "__main__":
    cli.run(main)
