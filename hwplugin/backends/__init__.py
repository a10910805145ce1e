"""One package for each kind of device. They never import each other."""
