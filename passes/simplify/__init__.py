"""Algebra on element expressions: where generated code catches up with hand-written code."""
