"""Dask's scheduler, worker and client, as Seatrial sets them up. No other package imports Dask."""
