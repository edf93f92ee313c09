"""Gradient descent under way: the trainers, and the order in which they visit ratings."""
