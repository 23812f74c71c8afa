"""The compiler's passes: pure functions, called in the order that `pipeline` fixes."""
