"""The expression IR, its C and CUDA renderers, and compilation args."""
