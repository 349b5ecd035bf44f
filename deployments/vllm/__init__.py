"""What the cluster recipes load into vLLM, whose environment has no Seatrial."""
