"""Which channels are speakers, and which are side channels such as pitch.

`None` means that side channels were never declared. An empty sequence declares that every channel is a speaker.
"""

from collections.abc import Collection, Iterable, Sequence

from unitjax.core.errors import UserError, suggestion

SideChannels = Sequence[str] | None

_UNDECLARED_SPEAKERS = 2  # the most channels that are taken for speakers without asking


def named_as_speech(names: Iterable[str]) -> list[str]:
    """The names that start with "unit", such as unitA, sorted."""
    return sorted(name for name in names if str(name).lower().startswith("unit"))


def check_side_channels(given: SideChannels | str, channels: Collection[str], origin: object) -> tuple[str, ...] | None:
    """The side channels that a user named, which must be among `channels`."""
    if given is None:
        return None
    names = tuple(given.replace(",", " ").split() if isinstance(given, str) else given)
    for name in names:
        if name not in channels:
            hint = suggestion(str(name), list(map(str, channels)))
            raise UserError(f"side_channels names {name}, but {origin} has no such channel. {hint}")
    if names and set(names) >= set(channels):
        raise UserError(f"side_channels names every channel of {origin}. At least one must be a speaker.")
    return names


def side_channels_among(stored: SideChannels, channels: Collection[str]) -> tuple[str, ...] | None:
    """Restricts declared side channels to `channels`. A declaration that names none or all of them gives None."""
    if stored is None:
        return None
    present = tuple(name for name in stored if name in channels)
    return None if stored and len(present) in (0, len(channels)) else present


def known_speakers(channels: Sequence[str], side_channels: SideChannels) -> list[str]:
    """The channels that are not side channels. With no declaration: those named as speech, or all, if at most two."""
    if side_channels is not None:
        return [name for name in channels if name not in side_channels]
    speakers = named_as_speech(channels) or list(channels)
    return speakers if len(speakers) <= _UNDECLARED_SPEAKERS else []


def all_speakers(channels: Sequence[str], side_channels: SideChannels, origin: object) -> list[str]:
    """Like `known_speakers`, but raises a `UserError` if any channel may or may not be a speaker."""
    speakers = known_speakers(channels, side_channels)
    if side_channels is None and len(speakers) < len(channels):
        raise UserError(
            f"{origin} has the channels {', '.join(map(str, channels))}, and it is not known which are speakers. "
            "Name the others with side_channels, or leave it empty (--side-channels=) if all are speakers."
        )
    return speakers
