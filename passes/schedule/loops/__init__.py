"""The hooks of the forward and the backward loop, which every family shares."""
