"""The devices that the planner knows, and how a cluster links them."""
