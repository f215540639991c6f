"""Which accelerator this machine has, whether or not JAX can use it.

It needs only the standard library, so that a notebook can run it before anything is installed.
"""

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
