"""Runs a run's trials on the workers that `rollout.workers` names. The cluster itself is in `seatrial.cluster`."""
