"""`seatrial replay`: runs a recorded episode again with no model, shows what differs, and grades it again."""
