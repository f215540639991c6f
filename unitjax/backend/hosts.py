"""Joining several hosts into one computation. Nothing opens a socket unless this is asked for."""

import os
import sys
from typing import Annotated

import pydantic

from unitjax.core.errors import UserError
from unitjax.core.options import Count, Natural, options


@options
class Hosts:
    distributed: bool = False
    """Run as one of several hosts. Cloud TPU and Slurm need no more than this flag."""
    coordinator_address: Annotated[str, pydantic.Field(pattern=r"^.+:\d+$")] | None = None
    """Elsewhere: HOST:PORT of process 0."""
    num_processes: Count | None = None
    """Elsewhere: how many processes there are."""
    process_id: Natural | None = None
    """Elsewhere: this one's index, from 0."""
    heartbeat_timeout: Count = 100
    """Seconds of silence after which a host counts as dead, and the others exit."""

    def __post_init__(self) -> None:
        explicit = [value is not None for value in (self.coordinator_address, self.num_processes, self.process_id)]
        if not self.distributed and (any(explicit) or self.heartbeat_timeout != Hosts.heartbeat_timeout):
            raise ValueError("The options for several hosts need --distributed.")
        if any(explicit) and not all(explicit):
            raise ValueError("Give coordinator_address, num_processes and process_id together, or none of them.")
        if (self.process_id or 0) >= (self.num_processes or 1):
            raise ValueError("process_id counts from 0 and must be below num_processes.")

    def join(self) -> bool:
        """Connects, if asked to. Returns whether this is the process that writes the results."""
        if not self.distributed:
            return True
        import jax

        # Libraries of collectives print to standard output, which is for results.
        sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8")
        os.dup2(2, 1)
        jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM over
        address = self.coordinator_address
        try:
            jax.distributed.initialize(
                address,
                self.num_processes,
                self.process_id,
                cluster_detection_method="deactivate" if address else None,
                coordinator_bind_address=address if address and _is_loopback(address) else None,
                heartbeat_timeout_seconds=self.heartbeat_timeout,
            )
        except ValueError as error:
            raise UserError(
                f"Cannot join the other hosts: {error} Outside Cloud TPU and Slurm, "
                "give --coordinator-address, --num-processes and --process-id."
            ) from None
        return jax.process_index() == 0


def _is_loopback(address: str) -> bool:
    """JAX's coordinator listens on every interface unless it is told otherwise."""
    return address.startswith(("127.", "localhost:", "[::1]:"))
