"""Apart from the package's root, which stands above every layer."""

__version__ = "0.1.0"
