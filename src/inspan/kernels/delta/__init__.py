"""The gated delta net. `net` has the contract, and joins the other files' operations."""
