"""The kernel that computes and quantises the activations of a product, a row at a time."""
