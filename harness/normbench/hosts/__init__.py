"""The machines that a run takes place on: this one, or those of a Dask cluster."""
