"""One file for each ``task=``, which turns the config into a call and saves the result."""
