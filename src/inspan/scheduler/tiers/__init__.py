"""The bookkeeping of pages in host memory and on disk, under the device's names for them."""
