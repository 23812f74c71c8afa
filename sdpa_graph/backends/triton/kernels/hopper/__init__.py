"""Skeletons in Gluon for sm_90: TMA, asynchronous wgmma and warp specialisation."""
