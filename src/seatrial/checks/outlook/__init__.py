"""What `seatrial check` predicts of a run: what it will cost, and what its held-out tasks can show."""
