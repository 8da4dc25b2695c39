"""A rank's share of the pages in host memory and on disk, which threads move beside the steps."""
