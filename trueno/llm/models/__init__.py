"""The architectures, each as a graph."""
