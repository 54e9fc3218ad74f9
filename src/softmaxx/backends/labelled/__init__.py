"""Arrays with named axes and labels: pandas and xarray."""
