"""The choice of attention backends, as pure functions of plain data: no torch, no vLLM."""
