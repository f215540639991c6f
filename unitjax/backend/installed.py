"""Which accelerator this machine has, whether or not JAX can use it, and whether an install calls for a restart.

It needs only the standard library, so that a notebook can run it before anything is installed.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

_GOOGLE = "0x1ae0"  # the vendor on the PCI bus
_TPUS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}  # its other devices are network cards


def accelerator_extra(root: Path = Path("/")) -> str | None:
    """The extra that installs JAX's plugin for this machine: "cuda", "tpu", or None if it has neither."""
    if any(root.glob("dev/nvidia[0-9]*")):
        return "cuda"
    for device in root.glob("sys/bus/pci/devices/*"):
        if (device / "vendor").read_text().strip() == _GOOGLE and (device / "device").read_text().strip() in _TPUS:
            return "tpu"
    return None


@contextmanager
def restart_check() -> Iterator[None]:
    """Goes around an install, and raises if it changed a package that this process has already imported."""
    before = _versions()
    yield
    changed = {name for name, _ in _versions() - before}
    imported = {
        name for top, names in metadata.packages_distributions().items() if top in sys.modules for name in names
    }
    if "jax" in sys.modules:  # it looks for its plugins only once
        imported |= {name for name in changed if name.startswith(("jax-cuda", "jax_cuda", "libtpu"))}
    if stale := ", ".join(sorted(changed & imported)):
        raise RuntimeError(
            f"The install changed {stale}, already in use. Restart the kernel "
            "(on Colab: Runtime > Restart session), then run the notebook again."
        )


def _versions() -> set[tuple[str, str]]:
    return {(package.name, package.version) for package in metadata.distributions()}
