"""What a program is made of: placements, specs, primitives and instructions. Nothing here has state."""
