"""What a mask says of tiles: which to visit, and which need no masking."""
