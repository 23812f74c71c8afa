"""How a kernel tells the host of a broken rule: in one 64-bit word, which is 0 while there is none.

A word is the ticket of a message. Its low bits have the sequence plus 1, or 0 if it names none.
"""

import zlib

from sdpa_graph.nodes.dtypes import INT64
from sdpa_graph.nodes.elements import Buffer

_SEQUENCE_BITS = 24
MAX_SEQUENCE = 2**_SEQUENCE_BITS - 1

# In a launch's addresses, where no tensor is.
MAILBOX_POSITION = -(2**31)
MAILBOX = Buffer("mailbox", INT64, (1,), (1,), MAILBOX_POSITION, alignment=INT64.itemsize)


def ticket(message: str) -> int:
    checksum = zlib.crc32(message.encode(errors="backslashreplace"))
    return checksum + 1 << _SEQUENCE_BITS


def ticket_and_sequence(word: int) -> tuple[int, int | None]:
    number = word & MAX_SEQUENCE
    return word - number, number - 1 if number else None
