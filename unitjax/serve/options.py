"""The options of the server, which a command reads before it imports JAX."""

from typing import Annotated

import pydantic

from unitjax.core.options import Count, options

MIMI = "kyutai/mimi"

# At 0 sampling would become greedy, which is another program to compile.
LiveTemperature = Annotated[float, pydantic.Field(ge=0.1, le=2)]


@options
class ServerOptions:
    host: str = "127.0.0.1"
    """The address to listen on. On any but this machine's own, the printed link holds a token."""
    port: Annotated[int, pydantic.Field(ge=0, le=65535)] = 8998
    """The port to listen on; 0 takes a free one."""
    sessions: Annotated[Count, pydantic.Field(le=256)] = 2
    """How many conversations may run at once."""
