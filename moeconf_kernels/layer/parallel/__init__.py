"""Expert parallelism: process groups, each rank's share of the experts, and token dispatch."""
