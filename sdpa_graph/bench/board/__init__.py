"""The board: every kind of attention beside every peer, and the targets that it is held to."""
