"""`seatrial eval` and `seatrial teach`, which sample a model without training it, and resume after a kill."""
