"""Plans graphs, keeps their launches, and runs them on torch tensors."""
