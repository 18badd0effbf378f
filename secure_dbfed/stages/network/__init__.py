"""The stage that trains a neural network."""
