"""The quantizer behind `FrozenExpertsConfig`.

transformers' loader stacks a layer's experts before a quantizer sees them, and keeps every shard
mapped until the end. So it loads only the dense weights, and the experts are read here, a few at a
time. `slots` hides them from that loader. `checkpoint` and `stacks` read tensors, `experts` and
`dense` turn them into weights, and `stored` is the format of a saved model. `quantizer` runs these
steps when transformers calls it.
"""
