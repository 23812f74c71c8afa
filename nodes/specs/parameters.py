"""What skeletons pass to hooks. Each has the name by which an `Axis` or a `Slot` reads it."""

from typing import Annotated, Any

# Indices. Batch and head are scalars, and the others are vectors that broadcast over a tile.
Batch = Annotated[Any, "b"]
Head = Annotated[Any, "h"]
Row = Annotated[Any, "i"]
Column = Annotated[Any, "j"]
Feature = Annotated[Any, "d"]
Summed = Annotated[Any, "k"]
Step = Annotated[Any, "r"]
Entry = Annotated[Any, "n"]

# Where a program is.
Number = Annotated[Any, "number"]  # of a piece of work
First = Annotated[Any, "first"]  # the lowest index of the tile that it owns
Tile = Annotated[Any, "tile"]  # along the axis that it loops over
FirstKey = Annotated[Any, "first_key"]  # of that tile
Place = Annotated[Any, "place"]  # in its loop, which is the tile unless those are listed
Block = Annotated[Any, "block"]  # within a slot of shared memory
Edge = Annotated[Any, "EDGE"]  # whether the tile needs its mask. It is known when compiling.

# In a loop.
Uniforms = Annotated[Any, "u"]  # what is constant for a program, worked out once
S = Annotated[Any, "s"]  # the first product
DP = Annotated[Any, "dp"]  # the second product
Exponentials = Annotated[Any, "e"]
Slope = Annotated[Any, "slope"]
Offset = Annotated[Any, "offset"]
RowVectors = Annotated[Any, "rows"]  # numbers that an earlier stage left for each query
Kept = Annotated[Any, "kept"]  # what one hook hands on to the next
Partial = Annotated[Any, "partial"]  # a reduction so far

# After a loop. `regions.Softmax` explains the statistics.
Accumulator = Annotated[Any, "acc"]
RowMax = Annotated[Any, "row_max"]
Total = Annotated[Any, "total"]
WeightMax = Annotated[Any, "weight_max"]
Unit = Annotated[Any, "unit"]
Largest = Annotated[Any, "largest"]  # of each row's magnitudes, for an amax
Found = Annotated[Any, "found"]  # the results of scans

# In a sweep: the first row and column of each element's diagonal.
FirstRow = Annotated[Any, "i0"]
FirstColumn = Annotated[Any, "j0"]

# For a block map.
Lows = Annotated[Any, "lows"]
Highs = Annotated[Any, "highs"]
Shows = Annotated[Any, "shows"]
Hides = Annotated[Any, "hides"]
IsListed = Annotated[Any, "is_listed"]
FullCount = Annotated[Any, "full_count"]
PartialCount = Annotated[Any, "partial_count"]
