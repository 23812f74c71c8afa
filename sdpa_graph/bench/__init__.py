"""Races attention against other libraries, and checks every result against float64."""
