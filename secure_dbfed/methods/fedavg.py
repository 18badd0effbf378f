"""FedAvg (McMahan et al., 2017): the model is the mean of the clients', weighted by rows."""

from secure_dbfed.methods.method import Method


class FedAvg(Method):
    """The base class already averages. With all rows at one site, this is also `pooled`."""
