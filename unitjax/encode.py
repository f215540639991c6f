"""python -m unitjax.encode"""

import dataclasses
import shlex
from pathlib import Path

from tyro.conf import OmitArgPrefixes

from unitjax import cli
from unitjax.audio.options import CorpusOptions
from unitjax.backend.hosts import Hosts
from unitjax.core.options import Count, EncoderWindow, Kernel, Precision, changed_values, options


@options
class Arguments:
    """Turns recordings into a folder of units that train reads. The same command resumes, and adds new files."""

    input: Path
    """A folder of audio files, a wav2vec manifest, or one file."""
    output: Path
    """The folder to write."""
    encoder: str
    """kyutai/mimi, or HuBERT or wav2vec 2.0: a Hugging Face name or folder, or a fairseq .pt file."""
    layer: Count | None = None
    """The layer to quantise, from 1; by default that of the centroids, or else the middle one."""
    centroids: Path | None = None
    """A .npy or km.bin file, or a folder that encode wrote. Without it, k-means is fitted."""
    window: EncoderWindow | None = None
    """Frames that the encoder reads at once; by default as for the centroids (5000 for km.bin), or else 1024."""
    corpus: OmitArgPrefixes[CorpusOptions] = dataclasses.field(default_factory=CorpusOptions)
    precision: Precision = "auto"
    """The type of matrix products' operands; auto is the fastest that the hardware has."""
    attention_kernel: Kernel = "auto"
    """auto is cudnn on a GPU, splash on a TPU, and otherwise blockwise."""
    hosts: OmitArgPrefixes[Hosts] = dataclasses.field(default_factory=Hosts)


def main() -> None:
    arguments = cli.parse(Arguments, "encode")
    leader = arguments.hosts.join()
    from unitjax.audio.corpus import encode_corpus
    from unitjax.audio.loading import load_encoder
    from unitjax.backend.messages import failing_together
    from unitjax.data.formats.units import Units

    with failing_together():
        earlier = Units.in_folder(arguments.output)
        encoder = load_encoder(
            arguments.encoder,
            arguments.layer or earlier.layer,
            arguments.centroids,
            window=arguments.window or earlier.window,
            precision=arguments.precision,
            attention_kernel=arguments.attention_kernel,
        )
    result = encode_corpus(encoder, arguments.input, arguments.output, **changed_values(arguments.corpus))
    if not leader:
        return
    splits = " and ".join(f"{count:,} {name}" for name, count in result.recordings.items())
    print(f"Wrote {result.folder}: {splits} recordings, {result.frames:,} frames.")
    units = result.units
    layer = f" of layer {units.layer}" if units.layer else ""
    print(f"Of the {units.clusters} units{layer}, {len(units.silent_units or ())} are silent.")
    if result.skipped:
        print(f"Left out {len(result.skipped)}:", *result.skipped, sep="\n  ")
    data = shlex.quote(f"--config.data.path={result.folder}")
    print("Train with:", *(f"python -m unitjax.train --config={x} {data}" for x in ("dgslm", "voice")), sep="\n  ")


if __name__ == "__main__":
    cli.run(main)
