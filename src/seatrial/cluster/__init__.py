"""Runs jobs on worker processes that Dask schedules. Nothing here knows what a job does.

Dask decides which worker gets a job, and when. Its task is only a ticket: the worker that gets it connects to the
driver, and offers it a slot (`nodes/entry.py`). The job, its files and its result then go over that connection
(`link.py`). So no token and no secret passes the scheduler, and the driver alone decides which run of a job counts.

Dask is an optional dependency. Only `nodes/`, and through it `driver.py`, import it.
"""
