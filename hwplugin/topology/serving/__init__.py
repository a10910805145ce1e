"""How a model is to be served: its layout, its flags and the place of each rank."""
