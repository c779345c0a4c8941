"""`balance`: the work of ClassBalancer, with no pipeline."""
