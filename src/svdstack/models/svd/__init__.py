"""The SVD family, trained by stochastic gradient descent."""
