"""`hwplugin doctor`: what is wrong with this machine and its software."""
