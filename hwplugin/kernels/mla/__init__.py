"""Dense multi-head latent attention (MLA): the decode kernel, its tilings and its reference."""
