"""`hwplugin bench mla`: compiles and times the attention kernels."""
