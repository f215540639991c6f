"""What a text file of units may hold, so that ids, titles and commas are never trained on as units."""

import re
from collections.abc import Container

from unitjax.core.errors import UserError
from unitjax.core.files import read_lines
from unitjax.data.formats.dictionary import EOS
from unitjax.data.formats.text import Shard

_SAMPLE_TOKENS = 2**14
_FIELD = re.compile(r"""[^\s,;:|."'()\[\]{}]+""")
_AMONG_NUMBERS = re.compile(r"[0-9]+|<[^<>]+>|[-+*/=_]")  # a number, a tag such as <sil>, or a sign
_JOINED_NAMES = re.compile(r"\w\|\w|[^\W0-9],\w|\ufeff")


def refuse_non_units(shard: Shard, known: Container[str] = ()) -> None:
    """Refuses a text file of units that holds anything else. Symbols in `known` always count as units."""
    if not shard.from_text or not ((numbered := _is_numbered(shard)) or shard.is_channel):
        return
    if shard.column_line:
        raise UserError(
            f"{shard.origin}, line {shard.column_line}: a tab sets a column, such as an id, apart from the units. "
            "A line holds only units with spaces between them; `cut -f2` keeps the second column."
        )
    for symbol, _ in shard.dictionary.rows:
        if symbol not in known and (not _AMONG_NUMBERS.fullmatch(symbol) if numbered else _JOINED_NAMES.search(symbol)):
            lines = enumerate(read_lines(shard.origin), 1)
            number = next(number for number, line in lines if symbol in line.split())
            raise UserError(
                f"{shard.origin}, line {number}: {symbol[:40]!r} does not look like a unit. A line holds only "
                "units with spaces between them: no title, name or commas. If it is a unit, list it in a dictionary."
            )


def _is_numbered(shard: Shard) -> bool:
    """Whether the text is mostly numbers, whatever stands between them. Sentences may have many, and be no units."""
    ids = shard.file.ids(slice(_SAMPLE_TOKENS))
    fields = _FIELD.findall(shard.dictionary.decode(ids[ids != EOS]))
    return sum(map(str.isdecimal, fields)) > len(fields) * (0.5 if shard.is_channel else 0.8)
