"""A worker without its Ray shell: the engine joined to a back end and a kernel cache."""
