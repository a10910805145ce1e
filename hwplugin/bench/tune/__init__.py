"""`hwplugin tune`: compiles, checks, tunes and times our kernels, with only torch and Triton."""
