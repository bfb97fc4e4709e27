"""The router: logits, the choice of experts, capacity and load balancing."""
