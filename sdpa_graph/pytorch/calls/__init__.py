"""A `Call`, the options that it can have, and the checks that make one of a caller's arguments."""
