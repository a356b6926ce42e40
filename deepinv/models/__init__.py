"""Networks, and the weights and metadata that make them classifiers."""
