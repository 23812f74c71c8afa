"""How a kernel tells the host of a broken rule: in one 64-bit word, which is 0 while there is none.

From the top, a word has the rule's precedence, a checksum of its message, and the sequence plus 1.
The first two are its ticket. So the largest of several words is the one to report.
"""

import zlib

from sdpa_graph.nodes.dtypes import INT64
from sdpa_graph.nodes.elements import Buffer

_SEQUENCE_BITS, _CHECKSUM_BITS, _PRECEDENCES = 24, 31, 255
MAX_SEQUENCE = 2**_SEQUENCE_BITS - 1

# In a launch's addresses, where no tensor is.
MAILBOX_POSITION = -(2**31)
MAILBOX = Buffer("mailbox", INT64, (1,), (1,), MAILBOX_POSITION, alignment=INT64.itemsize)


def ticket(rank: int, message: str) -> int:
    """Rank 0 comes first."""
    checksum = zlib.crc32(message.encode(errors="backslashreplace")) % (1 << _CHECKSUM_BITS)
    return (max(_PRECEDENCES - rank, 1) << _CHECKSUM_BITS | checksum) << _SEQUENCE_BITS


def ticket_and_sequence(word: int) -> tuple[int, int | None]:
    number = word & MAX_SEQUENCE
    return word - number, number - 1 if 0 < number < MAX_SEQUENCE else None
