"""The data that the compiler works on: declared graphs, primitive programs and plans."""
