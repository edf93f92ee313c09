"""The parts of the Gibbs sampler behind the Bayesian models."""
