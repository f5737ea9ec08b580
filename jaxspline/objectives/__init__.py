"""What a fit minimises, other than squared error: losses and likelihoods."""
