"""Sites that compute, and a coordinator that only adds."""
