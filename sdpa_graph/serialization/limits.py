"""How large a graph file may be. Past these it is refused before any work is done on it."""

MAX_FILE_SIZE = 2**27
MAX_NESTING = 16
# Objects and arrays, each of which takes far more memory than its two brackets.
MAX_CONTAINERS = 3_000_000
MAX_NODES = 100_000
MAX_TENSORS = 200_000
# Of an expanded node. No array or object has more entries.
MAX_STEPS = 500_000
# On each side of any other node.
MAX_PORTS = 256
# Of any other array, such as a dim.
MAX_ENTRIES = 64
MAX_NAME_LENGTH = 4096
MAX_DIGITS = 40
