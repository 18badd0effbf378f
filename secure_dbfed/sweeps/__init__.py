"""Many runs on one split, to compare methods, privacy budgets and fairness targets."""
