"""The board: every kind of attention beside its peers, and the targets that it is held to."""
