"""A module an op family: check the call, emit an instruction."""
