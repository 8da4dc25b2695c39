"""Collectives over the vendor library, shared memory, RDMA and TCP, and their self-test."""
