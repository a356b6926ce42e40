"""Remove whole channels from a network, and mend the layers that read them."""
