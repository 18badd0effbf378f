"""How a run proceeds: methods state queries, sites answer them, and the coordinator only adds."""
