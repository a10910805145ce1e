"""A plan for a service manager, which runs `hwplugin launch` on each node."""
