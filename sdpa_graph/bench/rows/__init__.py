"""What is raced, as data. Nothing here imports torch."""
